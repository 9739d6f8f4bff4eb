"""Objects that earlier releases pickled still load, and give the results that they gave then.

Version 0.1.0 wrote `saved/version_1/pickles/`, and commit 1fdfb87 wrote `saved/version_2/pickles/` and
`saved/version_2/fused_models.pt`. Each `expected.json` has that release's results for the inputs below. The files
represent users' files, so never regenerate them with a later version.

- `softmax_linear`: a head with class weights, label smoothing, a logit scale, a soft cap and a z-loss.
- `stats`, `log_probs`: that head's `Stats` and `LogProbs`.
- `language_model`: a Llama with one layer, after `hf.fuse`; in version 2 with `label_smoothing` and `z_loss`.
- `array_result`, `table_result`: the `Result` of `fit` on an array and on a data frame.
- `estimator`: a fitted `SoftmaxRegression`.
- `fused_models.pt`: two models after `ts.fuse`, with a batch and their losses on it.
"""

import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import torch_softmax as ts
from torch_softmax.migrations.pickles import MOVED_NAMES

pytestmark = pytest.mark.filterwarnings("error:.*(builds its logits|is not fused)")

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
X = (torch.arange(24.0).view(6, 4) * 1.7).sin()
TARGET = torch.tensor([0, 3, -100, 4, 1, 1])
TOKENS = torch.tensor([[3, 7, 5, 10, 4], [9, 6, 3, 8, 8]])


def get_pickle_directory(version):
    return SAVED_DIRECTORY / f"version_{version}" / "pickles"


def load_pickle(version, name):
    return pickle.loads((get_pickle_directory(version) / f"{name}.pkl").read_bytes())


def load_language_model(version):
    return torch.load(get_pickle_directory(version) / "language_model.pt", weights_only=False)


def load_expected(version, name):
    return json.loads((get_pickle_directory(version) / "expected.json").read_text())[name]


def assert_matches_saved(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, rtol=1e-5, atol=1e-6)


def assert_predictions_match(model, x, expected):
    assert_matches_saved(model.predict_proba(x), expected["probabilities"])
    assert model.predict(x).tolist() == expected["predictions"]


@pytest.mark.parametrize("version", [1, 2])
def test_softmax_linear_keeps_its_parameters_and_options(version):
    head, expected = load_pickle(version, "softmax_linear"), load_expected(version, "softmax_linear")
    assert type(head) is ts.SoftmaxLinear
    loss = head(X, TARGET)
    loss.backward()
    assert_matches_saved(loss, expected["loss"])
    assert_matches_saved(head.weight.grad, expected["grad_weight"])
    assert_matches_saved(head(X), expected["logits"])


@pytest.mark.parametrize(
    "version, name, record_class", [(1, "stats", ts.Stats), (2, "stats", ts.Stats), (2, "log_probs", ts.LogProbs)]
)
def test_record_keeps_its_fields(version, name, record_class):
    record = load_pickle(version, name)
    assert type(record) is record_class
    for field, expected in load_expected(version, name).items():
        assert_matches_saved(getattr(record, field), expected)


@pytest.mark.parametrize("head_kind", ["linear", "subclass"])
def test_fused_model_is_still_fused(head_kind):
    saved = torch.load(SAVED_DIRECTORY / "version_2" / "fused_models.pt", weights_only=False)
    loaded_model = saved["models"][head_kind]
    for model in loaded_model, pickle.loads(pickle.dumps(loaded_model)):
        logits = model(saved["x"])
        assert type(logits) is not torch.Tensor
        assert F.cross_entropy(logits.mT, saved["target"]).item() == pytest.approx(saved["losses"][head_kind])
        assert isinstance(model[2], ts.SoftmaxLinear) == (head_kind == "linear")


@pytest.mark.parametrize("version", [1, 2])
def test_language_model_is_still_fused(version):
    loaded_model, expected = load_language_model(version), load_expected(version, "language_model")
    for model in loaded_model, pickle.loads(pickle.dumps(loaded_model)):
        output = model(TOKENS, labels=TOKENS)
        output.loss.backward()
        assert type(output.logits) is not torch.Tensor
        # The wrapper around `forward` sets `logits` to None, and version 1 pickles have no wrapper.
        assert (output.logits is None) == (version == 2)
        assert_matches_saved(output.loss, expected["loss"])
        assert_matches_saved(model.lm_head.weight.grad, expected["grad_weight"])


@pytest.mark.parametrize("version", [1, 2])
def test_data_parallel_replica_of_language_model_has_its_own_forward(version):
    replica = load_language_model(version)._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("version", [1, 2])
def test_result_for_arrays_predicts_as_before(version):
    result = load_pickle(version, "array_result")
    assert type(result) is ts.Result
    assert_predictions_match(result, X.numpy(), load_expected(version, "array_result"))


@pytest.mark.parametrize("version", [1, 2])
def test_result_for_table_predicts_as_before(version):
    expected = load_expected(version, "table_result")
    assert_predictions_match(load_pickle(version, "table_result"), pd.DataFrame(expected["rows"]), expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimator_predicts_as_before():
    estimator = load_pickle(2, "estimator")
    assert type(estimator) is ts.SoftmaxRegression
    assert estimator.get_params() == ts.SoftmaxRegression(device="cpu").get_params()
    assert_predictions_match(estimator, X.numpy(), load_expected(2, "estimator"))


def test_every_moved_name_resolves_to_its_target():
    for (old_module, old_name), (new_module, new_name) in MOVED_NAMES.items():
        target = getattr(importlib.import_module(f"torch_softmax.{new_module}"), new_name)
        assert pickle.loads(f"ctorch_softmax.{old_module}\n{old_name}\n.".encode()) is target


def test_pickle_loads_in_process_that_has_not_imported_the_package():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).prediction.tolist())"
    stats_pickle = (get_pickle_directory(2) / "stats.pkl").read_bytes()
    output = subprocess.check_output([sys.executable, "-c", code], input=stats_pickle)
    assert json.loads(output) == load_expected(2, "stats")["prediction"]


def test_scanning_module_aliases_does_not_import_torch():
    code = """
import importlib.util, inspect, sys
import torch_softmax
for name, module in list(sys.modules.items()):
    if name.startswith("torch_softmax."):
        assert importlib.util.find_spec(name).name == name
        assert not hasattr(module, "__warningregistry__")
        inspect.getmembers(module)
inspect.getmodule(inspect.currentframe())
assert "torch_softmax.engine.records" in sys.modules
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
