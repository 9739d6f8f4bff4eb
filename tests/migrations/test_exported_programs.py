"""Programs that earlier releases exported still load, and give the outputs and gradients that they gave then.

Version 0.1.0 wrote `saved/version_1/exported/`, and commit 1fdfb87 wrote `saved/version_2/exported/`, with
`torch.export.save`. Each `expected.json` has that release's results for the inputs below. The files represent users'
files, so never regenerate them with a later version.

- `mean`: a `SoftmaxLinear` with class weights, label smoothing, a logit scale, a soft cap and a z-loss.
- `per_row`: a `SoftmaxLinear` with `reduction="none"`, whose gradients are computed in backward.
- `stats`: `linear_cross_entropy_with_stats`.
- `log_probs`: `linear_log_probs` with a temperature.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_softmax  # noqa: F401 (the import registers the operators)

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
X = (torch.arange(24.0).view(6, 4) * 1.7).sin()
TARGET = torch.tensor([0, 3, -100, 4, 1, 1])


@pytest.mark.parametrize(
    "version, program_name",
    [(1, "mean"), (1, "per_row"), (1, "stats"), (2, "mean"), (2, "per_row"), (2, "stats"), (2, "log_probs")],
)
def test_outputs_and_gradients_match_saved_values(version, program_name):
    program_directory = SAVED_DIRECTORY / f"version_{version}" / "exported"
    expected = json.loads((program_directory / "expected.json").read_text())[program_name]
    module = torch.export.load(program_directory / f"{program_name}.pt2").module()

    x = X.clone().requires_grad_()
    outputs = module(x, TARGET)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grad_output = torch.arange(2.0, 2 + outputs[0].numel()).view(outputs[0].shape)
    gradients = torch.autograd.grad(outputs[0], [x, module.weight, module.bias], grad_output)

    expected_values = [*expected["outputs"], *expected["gradients"]]
    for actual, expected_value in zip([*outputs, *gradients], expected_values, strict=True):
        np.testing.assert_allclose(actual.detach(), expected_value, rtol=1e-5, atol=1e-5)
