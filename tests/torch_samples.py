"""A script that compares this package with torch on samples from torch's `op_db`, and prints how many it compared."""

import torch
import torch.nn.functional as F
from reference import LossArguments, assert_close, compute_loss_and_gradients
from torch.testing._internal.common_methods_invocations import op_db

import torch_softmax as ts

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}


def iter_samples(operator_name, dtype):
    for op in op_db:
        if op.name == operator_name:
            yield from op.sample_inputs("cpu", dtype, requires_grad=True)


def compute_unfused_loss(x, weight, target, bias, class_weight, **options):
    return F.cross_entropy(F.linear(x, weight, bias), target, class_weight, **options)


def compare_cross_entropy(dtype):
    """Compare `ts.cross_entropy` with `F.cross_entropy` on each sample, and return the number of samples."""
    sample_count = 0
    for sample in iter_samples("nn.functional.cross_entropy", dtype):
        (target,) = sample.args
        actual = compute_loss_and_gradients(ts.cross_entropy, (sample.input, target), **sample.kwargs)
        expected = compute_loss_and_gradients(F.cross_entropy, (sample.input, target), **sample.kwargs)
        assert_close(actual, expected, TOLERANCES[dtype])
        sample_count += 1
    return sample_count


def convert_options(torch_options):
    """Convert the keywords of torch's `linear_cross_entropy` to those of `ts.linear_cross_entropy`."""
    options = dict(torch_options)
    options.pop("linear_bias", None)  # passed as `bias`
    options.pop("options", None)  # torch's performance options
    options["class_weight"] = options.pop("weight", None)
    if options.get("ignore_index") is None:
        options["ignore_index"] = -100
    return options


def compare_linear_cross_entropy(dtype):
    """Compare the samples whose weight is 2-D with the unfused loss, and return the number of those samples."""
    sample_count = 0
    for sample in iter_samples("nn.functional.linear_cross_entropy", dtype):
        weight, target = sample.args
        if weight.ndim != 2:
            continue
        tensors = LossArguments(sample.input, weight, target, sample.kwargs.get("linear_bias"))
        options = convert_options(sample.kwargs)
        actual = compute_loss_and_gradients(ts.linear_cross_entropy, tensors, **options)
        expected = compute_loss_and_gradients(compute_unfused_loss, tensors, **options)
        assert_close(actual, expected, TOLERANCES[dtype])
        sample_count += 1
    return sample_count


def main():
    sample_count = 0
    for dtype in TOLERANCES:
        sample_count += compare_cross_entropy(dtype)
        sample_count += compare_linear_cross_entropy(dtype)
    print(sample_count)


if __name__ == "__main__":
    main()
