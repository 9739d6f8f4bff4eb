"""On Linux, large internal CPU buffers come from a pool. Returned gradients come from torch's allocator."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import compute_loss_and_gradients, make_inputs
from subprocess_cases import run_subprocess_case

import torch_softmax as ts
from torch_softmax.runtime import buffer_pool, memory
from torch_softmax.runtime.memory import MIB

skip_unless_linux = pytest.mark.skipif(sys.platform != "linux", reason="the buffer pool exists only on Linux")
# Each case is ((row_count, feature_count, class_count), options), and has a dx or a dW of over 4 MiB.
LARGE_GRADIENT_CASES = {
    "few_rows": ((4, 256, 8000), {}),
    "few_classes": ((5000, 256, 10), {}),
    "row_chunks": ((1100, 1024, 1100), {"chunk_size": 600}),
    "class_blocks": ((40, 256, 8000), {"chunk_size": 16}),
    "torch_backend": ((4, 256, 8000), {"backend": "torch"}),
}


def allocate_bytes(byte_count):
    return memory.allocate_buffer((byte_count,), torch.uint8, like=torch.empty(0))


@pytest.mark.parametrize("shape, options", LARGE_GRADIENT_CASES.values(), ids=LARGE_GRADIENT_CASES)
def test_large_gradients_are_resizable_and_visible_to_the_profiler(shape, options):
    tensors = make_inputs(*shape)
    compute_loss_and_gradients(ts.linear_cross_entropy, tensors, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ts.linear_cross_entropy(*tensors, **options).backward()
    allocation_sizes = {event.cpu_memory_usage for event in profile.events()}
    largest_gradient = max(tensors.x.grad, tensors.weight.grad, key=torch.numel)
    assert largest_gradient.nbytes in allocation_sizes
    for gradient in tensors.x.grad, tensors.weight.grad:
        assert gradient.untyped_storage().resize_(0).nbytes() == 0


def test_large_gradients_are_unchanged_by_later_calls():
    tensors = make_inputs(row_count=4, feature_count=256, class_count=8000)
    first_result = compute_loss_and_gradients(ts.linear_cross_entropy, tensors)
    expected = [tensor.clone() for tensor in first_result]
    for _ in range(2):
        compute_loss_and_gradients(ts.linear_cross_entropy, tensors, label_smoothing=0.5)
    assert all(map(torch.equal, first_result, expected))
    assert all(map(torch.equal, copy.deepcopy(first_result.gradients), expected[1:]))
    assert all(map(torch.equal, [gradient.share_memory_() for gradient in first_result.gradients], expected[1:]))


@skip_unless_linux
@pytest.mark.parametrize("limit_time", ["before", "after"], ids=["limit_before_pool_fills", "limit_after_pool_fills"])
def test_pooled_buffers_do_not_exhaust_an_address_space_limit(limit_time):
    assert run_subprocess_case("repeat_call_under_address_limit", limit_time).returncode == 0


@skip_unless_linux
def test_an_impossible_allocation_raises_and_empties_the_pool():
    allocate_bytes(8 * MIB)
    assert buffer_pool.free_mappings
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        allocate_bytes(2**60)
    assert not buffer_pool.free_mappings


@skip_unless_linux
# The operating system may reclaim the pages of a pooled buffer that is larger than `RESIDENT_MAPPING_MAX_BYTES`.
@pytest.mark.parametrize(
    "unit_bytes", [MIB, buffer_pool.RESIDENT_MAPPING_MAX_BYTES // 4], ids=["resident", "reclaimable"]
)
def test_a_buffer_is_reused_only_after_its_last_view_is_freed(unit_bytes):
    buffer_pool.clear_pool()
    view = allocate_bytes(8 * unit_bytes).fill_(7)[5:]
    address = view.untyped_storage().data_ptr()
    other_buffer = allocate_bytes(8 * unit_bytes).zero_()
    assert other_buffer.data_ptr() != address
    assert (view == 7).all()
    del view
    assert allocate_bytes(9 * unit_bytes).fill_(1).data_ptr() != address
    assert allocate_bytes(7 * unit_bytes).data_ptr() == address


@skip_unless_linux
def test_the_pool_keeps_the_newest_buffers_within_its_byte_limit():
    buffer_pool.clear_pool()
    for mebibytes in 100, 300, 700, 1100:
        allocate_bytes(mebibytes * MIB)
    assert [len(mapping) // MIB for mapping in buffer_pool.free_mappings] == [300, 700]


def test_a_live_buffer_is_not_reused_during_interpreter_exit():
    code = """
import atexit
def allocate():
    return memory.allocate_buffer((2**23,), torch.uint8, like=torch.empty(0))
# This handler is registered before torch's handlers, so it runs after them.
atexit.register(lambda: print(allocate().data_ptr() != first.data_ptr()))
import torch
from torch_softmax.runtime import memory
first = allocate()"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


def test_threads_never_share_a_buffer():
    def fill_and_check(value):
        for _ in range(30):
            tensor = allocate_bytes(4 * MIB).fill_(value)
            assert tensor.min() == tensor.max() == value

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(fill_and_check, range(4)))
