"""The Numba backend: kernel selection, its GEMM, every SIMD layout, and the disk cache of compiled kernels."""

import ctypes
import itertools
import sys

import numba
import pytest
import torch
from reference import (
    assert_close,
    assert_close_to_reference,
    compute_eager_loss,
    compute_float64_reference,
    compute_loss_and_gradients,
    compute_relative_errors,
    make_inputs,
)
from subprocess_cases import run_subprocess_case

import torch_softmax as ts
from torch_softmax import kernels
from torch_softmax.kernels.cpu import gemm
from torch_softmax.kernels.cpu.compiler import get_compiled_kernel
from torch_softmax.kernels.cpu.kernel_args import CpuKernelArgs
from torch_softmax.ops import planner
from torch_softmax.schedules import sizing

# Each `shape` is (N, D, K). The `launched_kernels` fixture identifies a kernel by the class of its arguments.
FEW_CLASSES, FEW_ROWS, SINGLE_CHUNK = "FewClassesArgs", "FewRowsArgs", "SingleChunkArgs"
ROW_KERNEL, GEMM = "CrossEntropyArgs", "GemmArgs"


def test_default_cpu_backend_is_numba():
    assert kernels.select_backend(None, torch.ones(1)).name == "numba"


@pytest.mark.parametrize(
    "shape, options, expected_kernels",
    [
        ((128, 784, 10), {}, [FEW_CLASSES]),
        ((1, 3, 2), {}, [FEW_CLASSES]),
        ((256, 128, 50), {}, [FEW_CLASSES]),
        ((128, 784, 10), {"reduction": "none"}, [FEW_CLASSES] * 2),
        ((16, 32, 3000), {}, [FEW_ROWS]),
        ((16, 256, 5000), {}, [FEW_ROWS] * 2),  # the logits are smaller than dW, so the gradients are deferred
        ((128, 784, 10), {"chunk_size": 64}, [ROW_KERNEL] * 2),
        ((1100, 300, 700), {}, [SINGLE_CHUNK]),
        ((200, 700, 1100), {}, [SINGLE_CHUNK] * 2),
        ((4100, 300, 700), {"chunk_size": 4100}, [GEMM, ROW_KERNEL, GEMM, GEMM]),
        ((1100, 300, 700), {"backend": "torch"}, []),
    ],
    ids=str,
)
def test_kernels_are_selected_by_shape_and_options(launched_kernels, monkeypatch, shape, options, expected_kernels):
    monkeypatch.setattr(gemm, "IS_FASTER_THAN_TORCH", True)
    compute_loss_and_gradients(ts.linear_cross_entropy, make_inputs(*shape), **options)
    assert launched_kernels == expected_kernels


@pytest.mark.parametrize(
    "shape, thread_count, expected_kernel",
    [
        ((100, 16, 5000), 2, SINGLE_CHUNK),
        ((100, 16, 5000), 7, FEW_ROWS),
        ((3000, 5, 300), 2, SINGLE_CHUNK),
        ((3000, 5, 300), 7, FEW_CLASSES),
    ],
    ids=str,
)
def test_kernel_with_per_task_partial_sums_is_selected_if_dx_or_dw_is_too_small_to_split_across_threads(
    launched_kernels, set_thread_count, shape, thread_count, expected_kernel
):
    set_thread_count(thread_count)
    inputs = make_inputs(*shape)
    assert_close_to_reference(compute_loss_and_gradients(ts.linear_cross_entropy, inputs), inputs)
    assert launched_kernels == [expected_kernel]


@pytest.mark.parametrize("ignored_fraction", [0.01, 0.5, 1])
@pytest.mark.parametrize("shape", [(301, 130, 500), (130, 901, 500)], ids=str)
def test_single_chunk_excludes_ignored_rows_from_matmuls(launched_kernels, shape, ignored_fraction):
    inputs = make_inputs(*shape)
    is_ignored = torch.rand(len(inputs.target)) < ignored_fraction
    inputs.target[is_ignored] = -100
    expected = compute_float64_reference(inputs, reduction="sum")
    inputs.x.data[is_ignored] = torch.nan
    assert_close(compute_loss_and_gradients(ts.linear_cross_entropy, inputs, reduction="sum"), expected, 2e-6)
    assert set(launched_kernels) == {SINGLE_CHUNK}


def test_bias_gradient_over_thousands_of_rows_has_at_most_twice_the_eager_error(launched_kernels):
    inputs = make_inputs(4096, 64, 1000)
    inputs.weight.data.zero_()
    inputs.bias.data.zero_()  # as at the start of a fit: the terms are equal, so their rounding errors do not cancel
    *_, expected_db = compute_float64_reference(inputs)
    *_, actual_db = compute_loss_and_gradients(ts.linear_cross_entropy, inputs)
    *_, eager_db = compute_loss_and_gradients(compute_eager_loss, inputs)
    assert (actual_db - expected_db).norm() <= 2 * (eager_db - expected_db).norm()
    assert launched_kernels == [SINGLE_CHUNK]


@pytest.mark.parametrize("row_count", [4, 200])
def test_large_transposed_weight_uses_row_chunks_to_avoid_a_copy(launched_kernels, row_count):
    inputs = make_inputs(row_count, 300, 2000)
    compute_loss_and_gradients(ts.linear_cross_entropy, inputs)
    assert ROW_KERNEL not in launched_kernels
    inputs = inputs._replace(weight=inputs.weight.detach().T.contiguous().T.requires_grad_())
    launched_kernels.clear()
    assert_close_to_reference(compute_loss_and_gradients(ts.linear_cross_entropy, inputs), inputs)
    assert set(launched_kernels) - {GEMM} == {ROW_KERNEL}


@pytest.mark.parametrize("feature_count, class_count", [(16, 49), (23, 200_000), (1355, 877)])
@pytest.mark.parametrize("frozen_input", [None, "x", "weight"])
def test_single_row_matches_reference(feature_count, class_count, frozen_input):
    inputs = make_inputs(1, feature_count, class_count)
    if frozen_input:
        getattr(inputs, frozen_input).requires_grad_(requires_grad=False)
    assert_close_to_reference(compute_loss_and_gradients(ts.linear_cross_entropy, inputs), inputs)


@pytest.mark.parametrize(
    "dtype, expected_kernels", [(torch.float32, [SINGLE_CHUNK]), (torch.bfloat16, [ROW_KERNEL] * 2)], ids=str
)
def test_cross_entropy_selects_kernels_by_the_dtype_of_the_logits(launched_kernels, dtype, expected_kernels):
    ts.cross_entropy(torch.randn(8, 100, dtype=dtype, requires_grad=True), torch.arange(8)).backward()
    assert launched_kernels == expected_kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("m, k, n", [(201, 850, 933), (8, 8, 8), (97, 17, 65), (9, 1600, 700)])
def test_gemm_is_correct_for_any_strides_and_thread_count(
    launched_kernels, monkeypatch, set_thread_count, dtype, m, k, n
):
    monkeypatch.setattr(gemm, "IS_FASTER_THAN_TORCH", True)
    monkeypatch.setattr(gemm, "MIN_MULTIPLY_ADDS", 1)
    padded_a = torch.randn(m, k + 9, dtype=dtype)[:, :k]
    a_layouts = padded_a, torch.randn(k, m, dtype=dtype).T, padded_a[:1].expand(m, k)
    b_layouts = torch.randn(k, n, dtype=dtype), torch.randn(n, k, dtype=dtype).T
    for a, b in itertools.product(a_layouts, b_layouts):
        results = []
        for thread_count in 1, 4, 6:
            set_thread_count(thread_count)
            buffer = torch.full((m + 1, n + 7), torch.nan, dtype=dtype)
            out = buffer[:m, :n]
            gemm.matmul(out, a, b, add=False)
            gemm.matmul(out, a, b, add=True)
            assert buffer.isnan().sum() == buffer.numel() - out.numel()
            results.append(out)
        assert_close(results[:1], [2 * a.double() @ b.double()], 20 * torch.finfo(dtype).eps)
        assert all(torch.equal(result, results[0]) for result in results)
    assert set(launched_kernels) == {GEMM}


@pytest.mark.parametrize("m, n", [(1, 237), (162, 1)])
def test_torch_backend_bfloat16_matmul_handles_strided_vectors(m, n):
    def make_layouts(row_count, column_count):
        row_major = torch.randn(row_count, column_count + 15).bfloat16()[:, :column_count]
        column_major = torch.randn(column_count, row_count + 15).bfloat16().T[:row_count]
        return row_major, column_major

    for a, b, out in itertools.product(make_layouts(m, 237), make_layouts(237, n), make_layouts(m, n)):
        kernels.TORCH_BACKEND.matmul(out.fill_(torch.nan), a, b, add=False)
        assert_close([out], [a.double() @ b.double()], 2**-7)


def test_torch_matmul_is_used_where_gemm_kernel_is_not_faster(launched_kernels, monkeypatch):
    monkeypatch.setattr(gemm, "IS_FASTER_THAN_TORCH", False)
    inputs = make_inputs(1100, 300, 700)
    assert_close_to_reference(compute_loss_and_gradients(ts.linear_cross_entropy, inputs), inputs)
    assert launched_kernels == [ROW_KERNEL]


@pytest.mark.parametrize("is_native", [False, True], ids=["upcast", "native"])
@pytest.mark.parametrize("chunk_size", [30, 1000])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_bfloat16_error_is_at_most_the_larger_of_eager_error_and_one_rounding_error(
    monkeypatch, is_native, chunk_size, reduction
):
    """With native bfloat16 instructions, some ignored rows stay in the matmuls. NaN in their x must not propagate."""
    monkeypatch.setattr(sizing, "has_native_bfloat16", lambda: is_native)
    inputs = make_inputs(100, 32, 200, torch.bfloat16)
    inputs.target[::3] = -100
    expected = compute_float64_reference(inputs, reduction=reduction)
    eager_errors = compute_relative_errors(
        compute_loss_and_gradients(compute_eager_loss, inputs, reduction=reduction), expected
    )
    inputs.x.data[::3] = torch.nan
    actual = compute_loss_and_gradients(ts.linear_cross_entropy, inputs, chunk_size=chunk_size, reduction=reduction)
    assert all(
        error <= max(eager_error, 2**-8)
        for error, eager_error in zip(compute_relative_errors(actual, expected), eager_errors)
    )
    (schedule,) = planner.schedule_cache.values()  # the schedule that the call selected
    assert schedule.precision.operands == (torch.bfloat16 if is_native else torch.float32)


@pytest.mark.parametrize(
    "cpu_feature, expected_layout",  # register count x bytes per register
    [("avx512f", "32 x 64"), ("avx", "16 x 32"), ("sse2", "16 x 16"), ("neon", "32 x 16")],
)
def test_simd_layout_matches_reference(cpu_feature, expected_layout, tmp_path):
    """LLVM's optimiser is off, which cuts the time by a third. The other tests run the host's layout with it on."""
    process = run_subprocess_case("check_simd_layout", cpu_feature, NUMBA_OPT="0", NUMBA_CACHE_DIR=str(tmp_path))
    assert process.stdout.strip() == expected_layout


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_kernels_do_not_access_memory_past_the_end_of_a_tensor():
    assert run_subprocess_case("check_guard_page_accesses").returncode == 0


def test_second_process_loads_kernel_from_disk_cache(tmp_path):
    run_subprocess_case("check_row_kernel", NUMBA_CACHE_DIR=str(tmp_path))
    log = run_subprocess_case("check_row_kernel", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1").stdout
    assert "data loaded" in log and "data saved" not in log


def run_small_kernel():
    """Compile or load a kernel, check its result, and return it. `cfunc.cache_hits` counts disk cache loads."""

    def increment_kernel(args):  # a new function object for each call, which bypasses the in-memory cache
        return args.task_count + 1

    kernel = get_compiled_kernel(increment_kernel, CpuKernelArgs, torch.float32)
    args = CpuKernelArgs(task_count=41)
    assert kernel.call(ctypes.addressof(args)) == 42
    return kernel


@pytest.mark.parametrize(
    "pattern, corrupt",
    [
        pytest.param("*.nbi", lambda data: b"", id="empty_index"),
        pytest.param("*.nbc", lambda data: data[: len(data) // 2], id="truncated_code"),
        pytest.param("*.nbc", lambda data: data[:200] + bytes(400) + data[600:], id="partly_zeroed_code"),
    ],
)
def test_corrupt_cache_file_is_recompiled(monkeypatch, tmp_path, pattern, corrupt):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert run_small_kernel().cfunc.cache_hits == 0
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    assert run_small_kernel().cfunc.cache_hits == 0
    assert run_small_kernel().cfunc.cache_hits > 0
