"""The configurations of the `backend_config` fixture: each schedule of each backend, on each device.

They are derived from `schedules.SCHEDULES`, so a new schedule is tested as soon as it is listed there.
"""

import contextlib
from typing import NamedTuple

import pytest
import torch

import torch_softmax as ts
from torch_softmax import schedules
from torch_softmax.ops import planner
from torch_softmax.runtime import labels
from torch_softmax.runtime.integers import ceil_div
from torch_softmax.runtime.records import NO_GRAD
from torch_softmax.schedules import class_blocks, deferral

DEVICES = {"numba": ["cpu"], "torch": ["cpu", "cuda"], "triton": ["cpu", "cuda"]}
# A variant forces a code path that small inputs do not reach:
#   deferred      forward saves the logits, and backward computes the gradients
#   small_chunks  chunk_size=3
#   long_rows     the Triton kernel for rows that do not fit in registers
VARIANTS = {
    ("numba", "cpu_few_classes"): ["deferred"],
    ("numba", "cpu_few_rows"): ["deferred"],
    ("numba", "cpu_single_chunk"): ["deferred"],
    ("numba", "row_chunks"): ["deferred", "small_chunks"],
    ("torch", "row_chunks"): ["small_chunks"],
    ("triton", "gpu_exp_epilogue"): ["small_chunks"],
    ("triton", "gpu_single_chunk"): ["long_rows"],
    ("triton", "row_chunks"): ["small_chunks", "long_rows"],
}
MAX_CONSECUTIVE_SKIPS = 50  # `check_random_cases` stops after this many consecutive cases do not run the schedule


def compute_loss_on_device(device, x, weight, target, bias=None, function=ts.linear_cross_entropy, **options):
    """Call `function` on `device`. The arguments and the results are CPU tensors."""
    options = {name: _move_to_device(value, device) for name, value in options.items()}
    result = function(*(_move_to_device(tensor, device) for tensor in (x, weight, target, bias)), **options)
    if torch.is_tensor(result):
        return result.cpu()
    loss, stats = result
    return loss.cpu(), ts.Stats(**{name: tensor.cpu() for name, tensor in stats._asdict().items()})


def _move_to_device(value, device):
    return value.to(device) if torch.is_tensor(value) else value


class BackendConfig(NamedTuple):
    backend: str
    device: str
    schedule_path: str  # an entry of `schedules.SCHEDULES`
    variant: str | None = None

    @property
    def schedule_name(self):
        """The name of the schedule's module."""
        return self.schedule_path.partition(".")[0]

    @property
    def chunk_size(self):
        return 3 if self.variant == "small_chunks" else None

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @property
    def has_matmul_kernels(self):
        """Whether the schedule is a `GpuMatmulSchedule`."""
        return self.schedule_name in ("gpu_flash", "gpu_exp_epilogue", "gpu_recompute")

    def __str__(self):
        return "-".join(filter(None, [self.backend, self.device, self.schedule_name, self.variant]))

    def compute_loss(self, x, weight, target, bias=None, function=ts.linear_cross_entropy, **options):
        """Call `function` with this backend and on this device. The arguments and the results are CPU tensors."""
        options = {"backend": self.backend, "chunk_size": self.chunk_size} | options
        return compute_loss_on_device(self.device, x, weight, target, bias, function, **options)

    def to_device(self, value):
        return _move_to_device(value, self.device)


def list_backend_configs():
    configs = []
    for backend, paths in schedules.SCHEDULES.items():
        for device in DEVICES[backend]:
            for path in paths:
                config = BackendConfig(backend, device, path)
                variants = VARIANTS.get((backend, config.schedule_name), [])
                configs += [config, *(config._replace(variant=variant) for variant in variants)]
    return configs


BACKEND_CONFIGS = list_backend_configs()


def select_configs(predicate):
    """Return a mark that limits a test's `backend_config` to the configurations that satisfy `predicate`."""
    return pytest.mark.parametrize("backend_config", list(filter(predicate, BACKEND_CONFIGS)), ids=str, indirect=True)


def select_variants(*variants):
    """Return a mark that runs a test on every schedule, and again with each of `variants` that the schedule has."""
    return select_configs(lambda config: config.variant in (None, *variants))


def is_default_row_chunks(config):
    """Return whether `config` selects `RowChunks` on its device's default backend, without a variant."""
    is_default_backend = config.backend == ("numba" if config.device == "cpu" else "triton")
    return is_default_backend and config.schedule_name == "row_chunks" and config.variant is None


# A mark that runs a test once per device, for tests whose result does not depend on the schedule.
parametrize_devices = pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))],
)


class ScheduleOverride:
    """Selects the schedule of a `BackendConfig` for each supported call on its backend, and sets `has_run` if it runs.

    Before the schedule has run, the test is skipped at a call that the schedule does not support, or on which the
    variant has no effect. After it has run, an unsupported call gets the default schedule. So if a schedule might
    support only some of a test's calls, put the calls in separate parameter sets, or use `check_random_cases`.
    """

    def __init__(self, config, monkeypatch):
        self.has_run = False
        self._config = config
        self._select_default = schedules.select_schedule
        self._schedule = schedules.load_schedule(config.schedule_path)
        monkeypatch.setattr(planner, "schedule_cache", {})
        monkeypatch.setattr(schedules, "select_schedule", self._select_schedule)
        if config.schedule_name == "class_blocks":
            force_class_blocks(monkeypatch)
            self._record_class_blocks(monkeypatch)
        else:
            self._record_runs(monkeypatch)
        if config.has_matmul_kernels:
            force_several_tiles(monkeypatch, config)
        if config.variant == "deferred":
            limits = deferral.DeferralLimits(deferral.UNLIMITED_ROWS, deferral.UNLIMITED_ROWS)
            monkeypatch.setattr(deferral, "get_deferral_limits", lambda *_: limits)
        if config.variant == "long_rows":
            monkeypatch.setattr("torch_softmax.kernels.gpu.row_launch.SHORT_ROW_MAX_CLASSES", 0)

    def check_random_cases(self, check_case, case_count):
        """Call `check_case`, which generates and checks one case, until `case_count` cases have run the schedule.

        Stop early after `MAX_CONSECUTIVE_SKIPS` consecutive cases that do not run it. Skip the test if no case ran it.
        """
        run_count = skip_count = 0
        while run_count < case_count and skip_count < MAX_CONSECUTIVE_SKIPS:
            self.has_run = False
            with contextlib.suppress(pytest.skip.Exception):
                check_case()
            run_count += self.has_run
            skip_count = 0 if self.has_run else skip_count + 1
        self.has_run = run_count > 0
        if not self.has_run:
            pytest.skip(f"none of {skip_count} random cases applies to {self._config}")

    def _select_schedule(self, inputs, spec, backend_name):
        if backend_name != self._config.backend:
            return self._select_default(inputs, spec, backend_name)
        is_supported = self._schedule.supports(inputs, spec)
        if not self.has_run and not is_supported:
            pytest.skip(f"{self._config.schedule_name} does not support this call")
        if not self.has_run and not self._is_variant_effective(inputs, spec):
            pytest.skip(f"the {self._config.variant} variant has no effect on this call")
        return self._schedule if is_supported else self._select_default(inputs, spec, backend_name)

    def _is_variant_effective(self, inputs, spec):
        """Return False if the call would run the same code without the variant."""
        match self._config.variant:
            case "deferred":
                return spec.needs_grad != NO_GRAD and not deferral.must_defer_gradients(inputs, spec)
            case "small_chunks":
                return spec.options.chunk_size is not None and len(inputs.x) > spec.options.chunk_size
            case "long_rows":  # a divergence has no separate long-row kernel, and torch operators use no kernel
                uses_torch_operators = self._config.schedule_name == "row_chunks" and spec.dtype == torch.float64
                return spec.divergence is None and not uses_torch_operators
        return True

    def _record_runs(self, monkeypatch):
        run = self._schedule._run

        def record_and_run(*args, **kwargs):
            self.has_run = True
            return run(*args, **kwargs)

        monkeypatch.setattr(self._schedule, "_run", record_and_run)

    def _record_class_blocks(self, monkeypatch):
        """Set `has_run` when a forward or backward pass splits the classes into blocks, or has no valid row.

        A call of `_run` would prove too little, because `ClassBlocks` can fall back to row chunks.
        """
        make_chunks = self._schedule._make_chunks

        def make_and_record_chunks(schedule, row_state):
            chunks = make_chunks(schedule, row_state)
            self.has_run |= isinstance(chunks, class_blocks.ClassBlockIterator) or row_state.row_count == 0
            return chunks

        monkeypatch.setattr(self._schedule, "_make_chunks", make_and_record_chunks)


def force_class_blocks(monkeypatch):
    """Make `ClassBlocks` use up to three blocks of classes and two chunks of rows, however small the head is."""
    initialize = class_blocks.ClassBlocks.__init__

    def initialize_with_zero_unblocked_rows(schedule, *args, **kwargs):
        initialize(schedule, *args, **kwargs)
        schedule.max_unblocked_rows = 0  # up to this many rows, `ClassBlocks` would run row chunks instead

    def get_block_shape(schedule, inputs, row_count):
        return ceil_div(row_count, 2), ceil_div(len(inputs.weight), 3)

    monkeypatch.setattr(deferral, "MAX_UNBLOCKED_CLASSES", 0)
    # `ClassBlocks` is selected when `_has_tiny_chunk_size` is true, so make it true whenever the classes can be split.
    monkeypatch.setattr(deferral, "_has_tiny_chunk_size", deferral.can_split_classes)
    monkeypatch.setattr(class_blocks.ClassBlocks, "__init__", initialize_with_zero_unblocked_rows)
    monkeypatch.setattr(class_blocks.ClassBlocks, "get_block_shape", get_block_shape)


def force_several_tiles(monkeypatch, config):
    """Give each launch of a matmul kernel two splits, so that even small heads have several tiles in each split.

    The interpreter also gets tiles of a quarter of the classes, so that large heads stay fast. And like most calls on a
    GPU, it keeps the ignored rows.
    """
    from torch_softmax.kernels.gpu import matmul_plan

    select_tiles = matmul_plan.select_tiles

    def select_interpreter_tiles(kernel, x, class_count, register_pressure):
        block_classes = 1 << (ceil_div(class_count, 4) - 1).bit_length()
        block_classes = min(max(block_classes, 8), 4096)  # within the limits of a tensor descriptor and of a tile
        return select_tiles(kernel, x, class_count, register_pressure)._replace(rows=16, classes=block_classes)

    monkeypatch.setattr(matmul_plan, "select_split_count", lambda *_: 2)
    if config.is_interpreted:
        monkeypatch.setattr(matmul_plan, "select_tiles", select_interpreter_tiles)
        monkeypatch.setattr(labels, "drop_ignored_rows", lambda inputs, spec, selection, row_multiple: selection)
