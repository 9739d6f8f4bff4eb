"""The script that ops/test_distributed.py runs on two ranks. Most checks compare with a single process."""

import contextlib
import copy
import functools
import itertools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reference import (
    FakeSummaryWriter,
    assert_close,
    compute_float64_reference,
    compute_loss_and_gradients,
    losses,
    make_inputs,
)
from reference.buffers import LogitsRecorder
from reference.features import FEATURE_CASES
from reference.schedules import BACKEND_CONFIGS, ScheduleOverride
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import torch_softmax as ts
from torch_softmax.fusing import deferral
from torch_softmax.monitor import HeadMonitor
from torch_softmax.parallel import shard_classes


class ClassifierModel(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.body = nn.Linear(6, 20)
        self.head = ts.SoftmaxLinear(20, 11, **options)

    def forward(self, x, labels):
        return self.head(self.body(x), labels)


def gather_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(distributed_model, local_model):
    actual = [gather_full_tensor(parameter.grad) for parameter in distributed_model.parameters()]
    expected = [parameter.grad for parameter in local_model.parameters()]
    assert_close(actual, expected)


def assert_data_parallel_matches(wrap):
    """Assert that the documented way to average a loss over ranks gives the gradients of a single process.

    `wrap` makes a model data-parallel. The two ranks have 1 and 7 valid labels, and the class weights are unequal.
    """
    class_weight = torch.rand(11)
    x = torch.randn(2, 8, 6)  # (ranks, N, D)
    labels = torch.randint(11, (2, 8))  # (ranks, N)
    labels[0, 1:] = -100
    labels[1, 0] = -100
    local_model = ClassifierModel(class_weight=class_weight)
    model = copy.deepcopy(local_model)
    model.head.reduction = "sum"
    local_model(x, labels).backward()

    rank_x = x[dist.get_rank()]
    rank_labels = labels[dist.get_rank()]
    wrapped = wrap(model)
    divisor = class_weight[rank_labels[rank_labels != -100]].sum()
    dist.all_reduce(divisor)
    with HeadMonitor(model.head, summary_writer=None, every=1):
        loss = wrapped(rank_x, rank_labels) * dist.get_world_size() / divisor
        loss.backward()
    assert_same_gradients(model, local_model)


def check_ddp(mesh):
    assert_data_parallel_matches(nn.parallel.DistributedDataParallel)


def check_fsdp(mesh):
    assert_data_parallel_matches(lambda model: fully_shard(model, mesh=mesh))


def check_fsdp_with_head_as_separate_unit(mesh):
    def wrap(model):
        fully_shard(model.head, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_data_parallel_matches(wrap)


def check_unsupported_uses_of_sharded_weight_raise(mesh):
    head = fully_shard(ts.SoftmaxLinear(20, 11), mesh=mesh)
    rank_x = torch.randn(2, 8, 20)[dist.get_rank()]
    with pytest.raises(ValueError, match="same x and target on every rank"):
        ts.linear_cross_entropy(rank_x, head.weight, torch.arange(8), head.bias)
    feature_sharded_weight = distribute_tensor(torch.ones(4, 20), mesh, [Shard(1)])
    with pytest.raises(NotImplementedError, match="Shard"):
        ts.linear_cross_entropy(torch.ones(20), feature_sharded_weight, torch.tensor(0))


def check_fused_language_model_under_fsdp(mesh):
    from language_models import TOKENS, make_causal_lm

    from torch_softmax.hf import fuse, log_probs

    original = make_causal_lm()
    model = fuse(copy.deepcopy(original))
    fully_shard(model.lm_head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    rank_tokens = TOKENS[dist.get_rank()].unsqueeze(0)
    output = model(rank_tokens, labels=rank_tokens)
    output.loss.backward()
    original(TOKENS, labels=TOKENS).loss.backward()
    assert output.logits is None
    assert_same_gradients(model, original)

    log_probs(model, input_ids=rank_tokens, labels=rank_tokens).entropy.mean().backward()
    log_probs(original, input_ids=TOKENS, labels=TOKENS).entropy.mean().backward()
    assert_same_gradients(model, original)


def check_fused_model_under_ddp_and_fsdp(mesh):
    from small_gpt import GPT, TOKENS, K, compute_loss_after_forward, compute_loss_in_forward

    def wrap_in_ddp(model):
        return nn.parallel.DistributedDataParallel(model)

    def shard_root(model):
        return fully_shard(model, mesh=mesh, reshard_after_forward=True)

    def shard_blocks_head_and_root(model):
        for module in *model.blocks, model.lm_head:
            fully_shard(module, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def shard_then_fuse(model):
        model.lm_head = copy.deepcopy(original.lm_head)  # replaces the head that the loop below has already fused
        return ts.fuse(shard_blocks_head_and_root(model))

    for wrap, compute_loss in itertools.product(
        [wrap_in_ddp, shard_root, shard_blocks_head_and_root, shard_then_fuse],
        [compute_loss_in_forward, compute_loss_after_forward],
    ):
        original = GPT()
        original.lm_head = nn.Linear(16, K)
        model = wrap(ts.fuse(copy.deepcopy(original)))
        for _ in range(2):
            with LogitsRecorder(K) as recorder:
                compute_loss(model, TOKENS[dist.get_rank(), None]).backward()
            compute_loss(original).backward()
            assert recorder.shapes == []
            assert_same_gradients(model, original)


def check_fused_model_with_find_unused_parameters(mesh):
    from small_gpt import GPT, TOKENS, compute_loss_after_forward, compute_loss_in_forward

    for compute_loss in compute_loss_in_forward, compute_loss_after_forward:
        original = GPT()
        model = nn.parallel.DistributedDataParallel(ts.fuse(copy.deepcopy(original)), find_unused_parameters=True)
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            compute_loss(model, TOKENS[dist.get_rank(), None]).backward()
        compute_loss(original).backward()
        assert_same_gradients(model, original)
        has_warned = any("builds its logits" in str(warning.message) for warning in caught_warnings)
        assert has_warned == (compute_loss is compute_loss_after_forward)


def run_on_cpu_schedules(check):
    """Call `check(backend=...)` once for each CPU schedule that supports the first loss call in `check`."""
    # Triton takes CPU tensors only in its interpreter, which conftest.py enables on machines without a GPU.
    has_interpreter = sys.platform == "linux" and torch.version.cuda is not None and not torch.cuda.is_available()
    run_count = 0
    for config in BACKEND_CONFIGS:
        if config.device != "cpu" or config.variant is not None or (config.is_interpreted and not has_interpreter):
            continue
        with pytest.MonkeyPatch.context() as monkeypatch, contextlib.suppress(pytest.skip.Exception):
            override = ScheduleOverride(config, monkeypatch)
            check(backend=config.backend)
            assert override.has_run, f"{config} did not run"
            run_count += 1
    assert run_count > 0


def shard_rows(tensor, mesh):
    return distribute_tensor(tensor.detach(), mesh, [Shard(0)])


def assert_sharded_loss_matches(tensors, mesh, backend, **options):
    sharded = tensors._replace(
        weight=shard_rows(tensors.weight, mesh).requires_grad_(),
        bias=shard_rows(tensors.bias, mesh).requires_grad_(),
    )
    grad_output = torch.randn(len(tensors.x) if options.get("reduction") == "none" else ())
    actual = compute_loss_and_gradients(
        ts.linear_cross_entropy, sharded, grad_output, backend=backend, chunk_size=4, **options
    )
    assert_close(
        [gather_full_tensor(tensor) for tensor in actual], compute_float64_reference(tensors, grad_output, **options)
    )

    _, actual_stats = ts.linear_cross_entropy_with_stats(**sharded._asdict(), backend=backend, **options)
    _, expected_stats = ts.linear_cross_entropy_with_stats(**tensors._asdict(), **options)
    assert_close(actual_stats, expected_stats)


def check_class_sharding(mesh):
    labeled_inputs = make_inputs(row_count=9, feature_count=20, class_count=11)
    labeled_inputs.target[2] = -100
    inputs_with_first_shard_masked = labeled_inputs._replace(
        target=labeled_inputs.target.clamp(min=6),
        bias=labeled_inputs.bias.detach().index_fill(0, torch.arange(6), -torch.inf).requires_grad_(),
    )
    all_options = dict(class_weight=torch.rand(11), label_smoothing=0.1, logit_scale=0.7, softcap=3.0, z_loss=0.01)
    soft_target_inputs = labeled_inputs._replace(target=torch.rand(9, 11, requires_grad=True))
    for tensors, options in [
        (labeled_inputs, dict(label_smoothing=0.1)),
        (inputs_with_first_shard_masked, {}),
        (labeled_inputs, dict(reduction="none", **all_options)),
        (soft_target_inputs, all_options),
    ]:
        run_on_cpu_schedules(functools.partial(assert_sharded_loss_matches, tensors, mesh, **options))


def assert_sharded_feature_matches(case, mesh, backend):
    arguments = case.make_arguments(row_count=5, class_count=11)
    sharded = dict(arguments)
    # The names are sorted so that both ranks run the collectives in the same order. `teacher_bias` need not be sharded.
    for name in sorted(arguments.keys() & {"weight", "bias", "teacher_weight"}):
        sharded[name] = shard_rows(arguments[name], mesh).requires_grad_(arguments[name].requires_grad)
    actual = losses.differentiate_call(functools.partial(case.function, backend=backend), sharded)
    losses.assert_within_rounding_error([gather_full_tensor(tensor) for tensor in actual], case.reference, arguments)


def check_class_sharding_of_every_feature(mesh):
    for case in FEATURE_CASES:
        run_on_cpu_schedules(functools.partial(assert_sharded_feature_matches, case, mesh))


class StudentModel(nn.Module):
    """A model whose head has a trainable `logit_scale`, and which calls both `log_probs` and `divergence`."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 20)
        self.head = ts.SoftmaxLinear(20, 11, logit_scale=nn.Parameter(torch.ones(1)))

    def forward(self, x, labels, teacher):
        hidden = self.body(x)
        outputs = self.head.log_probs(hidden, labels, temperature=0.8)
        divergence = self.head.divergence(hidden, x, teacher.weight, teacher.bias, beta=0.5)
        return divergence - (outputs.log_prob + 0.1 * outputs.entropy).mean()


def check_log_probs_and_divergence_under_fsdp(mesh):
    local_model, teacher = StudentModel(), nn.Linear(6, 11)
    x, labels = torch.randn(2, 8, 6), torch.randint(11, (2, 8))  # (ranks, N, D) and (ranks, N)
    for is_head_separate_unit in False, True:
        model = copy.deepcopy(local_model)
        if is_head_separate_unit:
            fully_shard(model.head, mesh=mesh)
        fully_shard(model, mesh=mesh)
        model(x[dist.get_rank()], labels[dist.get_rank()], fully_shard(copy.deepcopy(teacher), mesh=mesh)).backward()
        expected_model = copy.deepcopy(local_model)
        expected_model(x, labels, teacher).backward()
        assert_same_gradients(model, expected_model)


def check_sharded_module_with_trainable_scale(mesh):
    local_model = ts.SoftmaxLinear(20, 11, logit_scale=nn.Parameter(torch.tensor(1.5)), softcap=3.0)
    head = shard_classes(copy.deepcopy(local_model), mesh)
    x, _, labels, _ = make_inputs(row_count=8, feature_count=20, class_count=11)
    gather_full_tensor(head.log_probs(shard_rows(x, mesh), labels).entropy.sum()).backward()
    local_model.log_probs(x, labels).entropy.sum().backward()
    assert_same_gradients(head, local_model)
    assert_close([head.predict_proba(x)], [local_model.predict_proba(x)])


def check_sharded_module(mesh):
    local_model = ts.SoftmaxLinear(20, 11)
    x, _, labels, _ = make_inputs(row_count=8, feature_count=20, class_count=11)
    writer = FakeSummaryWriter()
    head = shard_classes(copy.deepcopy(local_model), mesh)
    with HeadMonitor(head, writer):
        loss = head(shard_rows(x, mesh), labels)
        loss.backward()
    assert_close([gather_full_tensor(loss)], [local_model(x, labels)])
    assert_close(head.topk(x), local_model.topk(x))
    assert_close([head.predict_proba(x)], [local_model.predict_proba(x)])
    assert ("gradient_norm" in writer) == (dist.get_rank() == 0)


def check_topk_and_several_targets_of_class_shards(mesh):
    x, weight, _, bias = (tensor.detach() for tensor in make_inputs(row_count=8, feature_count=20, class_count=11))
    sharded_weight, sharded_bias = shard_rows(weight, mesh), shard_rows(bias, mesh)
    options = dict(exclude=torch.randint(-1, 11, (8, 3)), softcap=3.0)
    for k in 1, 8:  # each shard has fewer than 8 classes
        expected = ts.linear_topk(x, weight, k, bias, **options)
        assert_close(ts.linear_topk(x, sharded_weight, k, sharded_bias, **options), expected)

    target, temperature = torch.randint(11, (8, 4)), torch.tensor(0.8)
    expected = ts.linear_log_probs(x, weight, target, bias, temperature=temperature, **options)
    actual = ts.linear_log_probs(
        shard_rows(x, mesh), sharded_weight, target, sharded_bias, temperature=temperature, **options
    )
    assert_close([gather_full_tensor(tensor) for tensor in actual], expected)


CHECKS = [
    check_ddp,
    check_fsdp,
    check_fsdp_with_head_as_separate_unit,
    check_unsupported_uses_of_sharded_weight_raise,
    check_fused_language_model_under_fsdp,
    check_fused_model_under_ddp_and_fsdp,
    check_fused_model_with_find_unused_parameters,
    check_class_sharding,
    check_class_sharding_of_every_feature,
    check_log_probs_and_divergence_under_fsdp,
    check_topk_and_several_targets_of_class_shards,
    check_sharded_module,
    check_sharded_module_with_trainable_scale,
]


def main(output_directory):
    """Write each check's traceback, or None if it passed, to this rank's JSON file in `output_directory`."""
    deferral.SMALL_HEAD_MAX_LOGITS = 0  # otherwise `ts.fuse` lets these small models materialise their logits
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    tracebacks = {}
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(mesh)
        except Exception:
            tracebacks[check.__name__] = traceback.format_exc()
        else:
            tracebacks[check.__name__] = None
    (output_directory / f"{dist.get_rank()}.json").write_text(json.dumps(tracebacks))
    dist.barrier()
    # Meshes keep gloo's threads alive, and a thread that frees a tensor while Python shuts down aborts the process.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
