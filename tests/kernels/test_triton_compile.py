"""The Triton kernels compile for real GPUs, and their machine code stays within its resource limits."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

SCRIPT_PATH = Path(__file__).parents[1] / "triton_variants.py"
# These cases launch each kernel at least once.
BASIC_CASES = [
    *("sgd_update", "long", "long_logits", "forward_kl", "short", "few_classes", "few_classes_bfloat16"),
    *("flash_float32", "exp_epilogue", "several_targets"),
]
CASES_BY_ARCHITECTURE = {80: BASIC_CASES, 90: [], 100: BASIC_CASES}  # an empty list selects all the cases
MAX_SHARED_MEMORY_KIB = {80: 163, 86: 99, 90: 227, 100: 227}  # that one program may use
MAX_ROW_KERNEL_SHARED_MEMORY_KIB = 48
# These kernels' tiles come from kernels/gpu/tuning.py.
TUNED_KERNELS = {"partial_softmax_kernel", "weight_gradient_kernel", "grad_logits_kernel", "label_logits_kernel"}


def compile_cases(architecture, case_names):
    """Return, for each case, the resource usage of the kernel variants that no earlier case has compiled.

    The cases run in a subprocess, in which Triton's interpreter is disabled.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script_arguments = [str(architecture), *case_names]
    command = [sys.executable, "-W", "error::UserWarning", SCRIPT_PATH, *script_arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout)


def list_kernel_names():
    """Return the names of the Triton functions in kernels/gpu/ that are entry points."""
    from torch_softmax.kernels import gpu

    names = set()
    for module_info in pkgutil.iter_modules(gpu.__path__):
        module = importlib.import_module(f"{gpu.__name__}.{module_info.name}")
        names |= {name for name, value in vars(module).items() if isinstance(value, triton.KernelInterface)}
    return {name for name in names if name.endswith("_kernel")}


def assert_within_limits(variant, architecture):
    assert variant["spilled_bytes"] == 0, variant
    assert not variant["has_atomics"], variant
    # Triton's thread-locality pass moves a reduction after its loop, even if the loop reads the result
    # (triton-lang/triton#11836).
    assert not variant["has_deferred_reductions"], variant
    is_tuned = variant["kernel"] in TUNED_KERNELS
    max_kib = MAX_SHARED_MEMORY_KIB[architecture] if is_tuned else MAX_ROW_KERNEL_SHARED_MEMORY_KIB
    assert variant["shared_memory_bytes"] <= max_kib * 1024, variant
    if is_tuned and architecture == 90 and "wgmma_count" in variant:
        # If ptxas cannot prove that the accumulators are unused meanwhile, it waits after every wgmma instruction.
        assert variant["wgmma_count"] > variant["wgmma_wait_count"] > 0, variant


def test_tiles_for_sm_86_fit_its_smaller_shared_memory():
    for variants in compile_cases(86, ["flash_128", "exp_epilogue"]).values():
        assert variants
        for variant in variants:
            assert_within_limits(variant, 86)


# One test for each architecture, so that parallel workers do not repeat a compilation.
@pytest.mark.parametrize("architecture", CASES_BY_ARCHITECTURE, ids="sm_{}".format)
def test_machine_code_is_within_resource_limits(architecture):
    variants_by_case = compile_cases(architecture, CASES_BY_ARCHITECTURE[architecture])
    variants = [variant for case_variants in variants_by_case.values() for variant in case_variants]
    assert {variant["kernel"] for variant in variants} == list_kernel_names()
    for variant in variants:
        assert_within_limits(variant, architecture)
        if variant["kernel"] in ("long_rows_kernel", "divergence_kernel"):
            assert variant["loop_instruction_counts"], variant
            assert not variant["has_sync_in_loop"], variant
            assert variant["vector_load_count"] > 0, variant
        if variant["kernel"] == "long_rows_kernel":
            assert variant["barrier_count"] <= 6, variant
            assert variant["register_count"] <= 64, variant  # 32 warps on a multiprocessor

    # The main loops of forward and backward each process 32 logits in an iteration. Together they may take at most 16
    # instructions for each logit.
    for case_name in "long", "long_logits":
        long_row_variants = [
            variant for variant in variants_by_case[case_name] if variant["kernel"] == "long_rows_kernel"
        ]
        assert 0 < sum(max(variant["loop_instruction_counts"]) for variant in long_row_variants) <= 16 * 32
    # The matmuls in the loops of `few_classes_kernel` have barriers, so this verifies that `has_sync_in_loop` works.
    assert any(variant["has_sync_in_loop"] for variant in variants if variant["kernel"] == "few_classes_kernel")

    if not CASES_BY_ARCHITECTURE[architecture]:
        # All cases have run. Repeating a call, or changing only the value of `softcap`, compiles no new variant.
        assert variants_by_case["long_repeated"] == variants_by_case["long_other_softcap"] == []
