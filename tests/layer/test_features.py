"""Properties that log-probabilities, divergences, trainable scales and margins must all have."""

import functools
import random

import pytest
import torch
from random_inputs import make_random_leaf, sample_options, sample_size
from reference import TOLERANCES, assert_close, losses
from reference.features import (
    EXCLUDE,
    FEATURE_CASES,
    FORWARD_KL,
    LOG_PROBS,
    MARGIN,
    SEVERAL_TARGETS,
    TRAINABLE_TEMPERATURE,
    make_trainable_scalar,
)
from reference.losses import assert_within_rounding_error, differentiate_call, to_float64
from reference.schedules import is_default_row_chunks, parametrize_devices, select_configs, select_variants
from reference.tracing import call_traced
from torch._subclasses.fake_tensor import FakeTensorMode

parametrize_cases = pytest.mark.parametrize("case", FEATURE_CASES, ids=str)
PER_CLASS_ARGUMENTS = "weight", "bias", "teacher_weight", "teacher_bias"


def get_trainable_arguments(arguments):
    return {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}


@parametrize_cases
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_values_and_gradients_match_reference(backend_config, case, dtype):
    case.assert_matches_reference(backend_config, case.make_arguments(row_count=6, dtype=dtype))


@select_variants()
@parametrize_cases
def test_many_classes_match_reference(backend_config, case):
    case.assert_matches_reference(backend_config, case.make_arguments(row_count=2, feature_count=16, class_count=9001))


def make_random_arguments(rng, case, row_count):
    class_count = sample_size(rng, 1, 512)
    dtype = rng.choice(list(TOLERANCES))
    arguments = case.make_tensors(row_count, sample_size(rng, 1, 256), class_count, dtype)
    candidates = {"logit_scale": rng.uniform(-1.5, 1.5), "softcap": rng.uniform(1, 30)}
    if case.reference is losses.compute_cross_entropy:
        arguments |= sample_options(rng, class_count)
        candidates["label_offset"] = (3 * torch.randn(row_count)).to(dtype).requires_grad_()
    else:
        candidates["temperature"] = rng.uniform(0.5, 3)
    if case.reference is losses.compute_divergence:
        arguments["beta"] = rng.choice([0.0, 1.0, rng.random()])
        arguments["reduction"] = rng.choice(["mean", "sum", "none"])
        candidates |= {"teacher_logit_scale": rng.uniform(-1.5, 1.5), "teacher_softcap": rng.uniform(1, 30)}
    arguments |= {name: value for name, value in candidates.items() if rng.random() < 0.6}
    for name in "logit_scale", "temperature":
        if name in arguments and rng.random() < 0.5:
            arguments[name] = make_trainable_scalar(arguments[name], dtype).requires_grad_(rng.random() < 0.7)
    for name, value in list(arguments.items()):
        if name.endswith("bias") and rng.random() < 0.5:
            del arguments[name]
        elif torch.is_tensor(value) and value.ndim:
            arguments[name] = make_random_leaf(rng, value)
    return arguments


@pytest.mark.parametrize(
    "case",
    [LOG_PROBS, FORWARD_KL, MARGIN, EXCLUDE, SEVERAL_TARGETS],
    ids=["log_probs", "divergence", "cross_entropy", "exclude", "several_targets"],
)
def test_random_calls_match_reference(backend_config, schedule_override, case):
    rng = random.Random(f"{backend_config} {case}")

    def check_random_call():
        row_count = sample_size(rng, 1, 12 if backend_config.is_interpreted else 128)
        chunk_size = None if backend_config.chunk_size is None else rng.randint(1, row_count)
        arguments = make_random_arguments(rng, case, row_count)
        case.assert_matches_reference(backend_config, arguments, chunk_size=chunk_size)

    # Triton's kernels are interpreted, or recompiled for each set of options. `EXCLUDE` has a slow reference.
    is_slow = backend_config.backend == "triton" or case is EXCLUDE
    schedule_override.check_random_cases(check_random_call, case_count=5 if is_slow else 40)


@parametrize_cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_error_assertion_rejects_errors_in_small_entries(case, dtype):
    arguments = case.make_arguments(row_count=30, class_count=50, dtype=dtype)
    correct = differentiate_call(case.reference, to_float64(arguments))
    assert_within_rounding_error(correct, case.reference, arguments)
    for index, tensor in enumerate(correct):
        is_small = tensor.abs() <= tensor[tensor != 0].abs().median()
        perturbed = list(correct)
        perturbed[index] = torch.where(is_small, tensor * (0.5 if dtype == torch.bfloat16 else 0.999), tensor)
        with pytest.raises(AssertionError, match=f"result {index}"):
            assert_within_rounding_error(perturbed, case.reference, arguments)


@select_variants("long_rows")
@parametrize_cases
@pytest.mark.parametrize("mask_value", [-torch.inf, -1e9])
def test_masking_classes_equals_removing_them(backend_config, case, mask_value):
    arguments = case.make_arguments(row_count=4, class_count=21)
    arguments.pop("exclude", None)
    if "softcap" in arguments:  # a soft cap would make masked logits finite, and label smoothing would weight them
        arguments = {name: value for name, value in arguments.items() if "softcap" not in name and "smooth" not in name}
    is_unmasked = torch.arange(21) >= 9  # with `ClassBlocks`, this masks the entire first block of 7 classes
    if "target" in arguments:
        arguments["target"] = torch.tensor([9, -100, 20, 12])
    for name in arguments.keys() & {"bias", "teacher_bias"}:
        arguments[name].detach()[~is_unmasked] = mask_value
    actual = differentiate_call(case.bind_backend(backend_config), arguments)

    unmasked_arguments = to_float64(arguments)
    for name in arguments.keys() & PER_CLASS_ARGUMENTS:
        tensor = unmasked_arguments[name]
        unmasked_arguments[name] = tensor.detach()[is_unmasked].requires_grad_(tensor.requires_grad)
    if "target" in arguments:
        unmasked_arguments["target"] = torch.tensor([0, -100, 11, 3])
    expected = differentiate_call(case.reference, unmasked_arguments)
    for name, actual_tensor, expected_tensor in zip(["loss", *get_trainable_arguments(arguments)], actual, expected):
        if name in PER_CLASS_ARGUMENTS:
            assert not actual_tensor[~is_unmasked].any()
            actual_tensor = actual_tensor[is_unmasked]
        assert_close([actual_tensor], [expected_tensor], 2e-5)


@select_variants("long_rows")
@pytest.mark.parametrize("case", [case for case in FEATURE_CASES if "softcap" in case.options], ids=str)
@pytest.mark.parametrize("mask_value", [-torch.inf, -1e9])
def test_with_softcap_masking_a_class_equals_giving_it_a_very_negative_logit(backend_config, case, mask_value):
    arguments = case.make_arguments(row_count=4)
    arguments["bias"].detach()[:5] = -1e3  # saturates the soft cap as −inf does, without NaNs in the reference
    expected = differentiate_call(case.reference, to_float64(arguments))
    arguments["bias"].detach()[:5] = mask_value
    actual = differentiate_call(case.bind_backend(backend_config), arguments)
    for actual_tensor, expected_tensor in zip(actual, expected):
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, rtol=1e-4, atol=1e-6)


@select_variants("deferred", "long_rows")
@parametrize_cases
def test_nan_in_ignored_row_has_no_effect(backend_config, case):
    arguments = case.make_arguments(row_count=5)
    expected = differentiate_call(case.bind_backend(backend_config), arguments)
    for name in arguments.keys() & {"x", "teacher_x", "label_offset"}:
        arguments[name].detach()[1] = torch.nan
    assert_close(differentiate_call(case.bind_backend(backend_config), arguments), expected)


@parametrize_cases
@pytest.mark.parametrize("row_count", [0, 1])
def test_no_valid_rows_give_zero_gradients(backend_config, case, row_count):
    arguments = case.make_arguments(row_count)
    if "mask" in arguments:
        arguments["mask"].zero_()
    else:
        arguments["target"].fill_(-100)
    loss, *gradients = differentiate_call(case.bind_backend(backend_config), arguments)
    assert loss.isnan() if loss.ndim == 0 else not loss.any()  # the mean is NaN, as in `F.cross_entropy`
    assert not any(gradient.any() for gradient in gradients)


@select_configs(is_default_row_chunks)  # the inputs are flattened before a schedule is selected
@parametrize_cases
def test_several_batch_dimensions_match_reference(backend_config, case):
    arguments = case.make_arguments(row_count=6)
    for name in arguments.keys() & {"x", "target", "teacher_x", "mask", "label_offset", "exclude"}:
        value = arguments[name]
        arguments[name] = value.detach().unflatten(0, (2, 3)).requires_grad_(value.requires_grad)
    case.assert_matches_reference(backend_config, arguments)


@select_variants("deferred")
@pytest.mark.parametrize(
    "case, trainable_name",
    [(case, name) for case in FEATURE_CASES for name in [None, *get_trainable_arguments(case.make_arguments())]],
    ids=str,
)
def test_call_with_at_most_one_trainable_input_matches_reference(backend_config, case, trainable_name):
    arguments = case.make_arguments(row_count=3)
    for name, leaf in get_trainable_arguments(arguments).items():
        leaf.requires_grad_(name == trainable_name)
    case.assert_matches_reference(backend_config, arguments)


@select_variants("deferred")
@parametrize_cases
def test_autocast_matches_reference(backend_config, case):
    arguments = case.make_arguments(row_count=5, dtype=torch.bfloat16)
    for name in arguments.keys() & PER_CLASS_ARGUMENTS:
        arguments[name] = arguments[name].detach().float().requires_grad_(arguments[name].requires_grad)
    with torch.autocast(backend_config.device, torch.bfloat16):
        case.assert_matches_reference(backend_config, arguments, dtype=torch.bfloat16)


@select_variants("deferred", "small_chunks")
@parametrize_cases
def test_retained_graph_accepts_another_grad_output(backend_config, case):
    arguments = case.make_arguments(row_count=7)
    leaves = list(get_trainable_arguments(arguments).values())
    loss = case.bind_backend(backend_config)(**arguments)
    for grad_output in torch.randn(2, *loss.shape):
        gradients = torch.autograd.grad(loss, leaves, grad_output, retain_graph=True)
        assert_within_rounding_error([loss, *gradients], case.reference, arguments, grad_output)


@parametrize_cases
def test_second_derivatives_pass_gradcheck(case):
    arguments = case.make_arguments(row_count=4, feature_count=3, class_count=5, dtype=torch.float64)
    leaves = get_trainable_arguments(arguments)

    def bind_constants(function):
        return lambda *tensors: function(**arguments | dict(zip(leaves, tensors)))

    function, tensors = bind_constants(case.function), tuple(leaves.values())
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors)
    # `functional.jvp` differentiates the backward pass at grad_output = 0.
    _, actual = torch.autograd.functional.jvp(function, tensors, tensors)
    _, expected = torch.autograd.functional.jvp(bind_constants(case.reference), tensors, tensors)
    assert_close([actual], [expected], 1e-10)


@pytest.mark.parametrize(
    "case", [case for case in FEATURE_CASES if "softcap" not in case.options] + [TRAINABLE_TEMPERATURE], ids=str
)
def test_masked_classes_give_finite_second_derivatives(case):
    arguments = case.make_arguments(row_count=4)
    if "target" in arguments:
        arguments["target"] = torch.tensor([9, -100, 14, 12])
    for name in arguments.keys() & {"bias", "teacher_bias"}:
        arguments[name].detach()[:9] = -torch.inf
    leaves = list(get_trainable_arguments(arguments).values())
    gradients = torch.autograd.grad(case.function(**arguments).sum(), leaves, create_graph=True)
    second_derivatives = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)
    assert all(derivative.isfinite().all() for derivative in [*gradients, *second_derivatives])


@parametrize_cases
def test_torch_func_grad_matches_reference(case):
    arguments = case.make_arguments()
    gradients = torch.func.grad(lambda leaves: case.function(**arguments | leaves).sum())(
        get_trainable_arguments(arguments)
    )
    assert_close(list(gradients.values()), differentiate_call(case.reference, to_float64(arguments)).gradients)


# The graph is the same for every schedule, and `test_custom_operator_matches_reference` runs each schedule.
@parametrize_devices
@parametrize_cases
def test_new_batch_size_and_tensor_values_do_not_recompile(device, case):
    torch.compiler.reset()
    # Inductor is slow, so use it only for the cases with `softcap`: each is its function's case with the most options.
    compile_backend = "inductor" if "softcap" in case.options else "aot_eager"

    @torch.compile(fullgraph=True, dynamic=True, backend=compile_backend)
    def compute_compiled(**tensors):
        return case.function(**tensors, **case.options)

    def compute_on_device(**arguments):
        tensors = {name: value.to(device) for name, value in arguments.items() if name not in case.options}
        return compute_compiled(**tensors)

    for batch_index, row_count in enumerate([6, 7]):
        arguments = case.make_arguments(row_count)
        for name in case.trainable_options:
            arguments[name].detach().mul_(1 + batch_index / 10)
        with torch.compiler.set_stance("fail_on_recompile" if batch_index else "default"):
            assert_within_rounding_error(differentiate_call(compute_on_device, arguments), case.reference, arguments)


@select_variants("small_chunks")
@parametrize_cases
def test_custom_operator_matches_reference(backend_config, case):
    traced_case = case._replace(function=functools.partial(call_traced, case.function))
    traced_case.assert_matches_reference(backend_config, case.make_arguments(row_count=6))


@parametrize_cases
def test_export_matches_reference_and_fake_tensors_give_same_shapes(case):
    class LossModule(torch.nn.Module):
        def forward(self, tensors):
            return case.function(**tensors, **case.options)

    def get_tensors(arguments):
        return {name: value for name, value in arguments.items() if torch.is_tensor(value)}

    program = torch.export.export(LossModule(), (get_tensors(case.make_arguments()),)).module()
    arguments = case.make_arguments()
    actual = differentiate_call(lambda **arguments: program(get_tensors(arguments)), arguments)
    assert_within_rounding_error(actual, case.reference, arguments)

    with FakeTensorMode():
        fake_results = differentiate_call(case.function, case.make_arguments())
    assert [tensor.shape for tensor in fake_results] == [tensor.shape for tensor in actual]


@parametrize_cases
def test_activation_checkpointing_matches_reference(case):
    arguments = case.make_arguments(row_count=40, feature_count=600, class_count=500)  # forward saves the logits
    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, case.function, use_reentrant=False)
    assert_within_rounding_error(differentiate_call(checkpointed, arguments), case.reference, arguments)
