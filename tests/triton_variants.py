"""Compiles the kernels that typical calls launch, for one GPU architecture and without a GPU.

    python tests/triton_variants.py 90 [CASE ...]

The script prints JSON that lists, for each of the `CASES`, the resource usage of the kernel variants that no earlier
case has compiled. The host code runs unchanged on a stub driver, so Triton specialises each launch as it would on the
GPU.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import torch_softmax as ts
from torch_softmax import kernels
from torch_softmax.kernels import gpu
from torch_softmax.kernels.gpu import launcher, sgd_update, tuning

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
ROW_COUNT = 5
TENSOR_CORE_KERNELS = {"partial_softmax_kernel", "weight_gradient_kernel", "grad_logits_kernel"}
# Disassembly is slow, so it is limited to the kernels whose loops test_triton_compile.py checks.
DISASSEMBLED_KERNELS = {"long_rows_kernel", "divergence_kernel", "few_classes_kernel", *TENSOR_CORE_KERNELS}
ALL_OPTIONS = dict(
    has_bias=True, returns_stats=True, label_smoothing=0.1, logit_scale=0.5, softcap=3.0, z_loss=0.1, reduction="none"
)
EXCLUDE = torch.ones(ROW_COUNT, 3, dtype=torch.long)
MATMUL_OPTIONS = dict(has_bias=True, returns_stats=True, z_loss=0.1, has_class_weight=True)


class StubDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def make_parameter(*shape, dtype=F32):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def make_head_inputs(class_count, dtype, feature_count=32):
    """Return x, the weight and the labels."""
    x = make_parameter(ROW_COUNT, feature_count, dtype=dtype)
    return x, make_parameter(class_count, feature_count, dtype=dtype), torch.zeros(ROW_COUNT, dtype=torch.long)


def run_loss(
    class_count,
    dtype,
    *,
    feature_count=32,
    has_bias=False,
    is_soft=False,
    has_class_weight=False,
    returns_stats=False,
    **options,
):
    x, weight, labels = make_head_inputs(class_count, dtype, feature_count)
    bias = make_parameter(class_count, dtype=dtype) if has_bias else None
    target = torch.ones(ROW_COUNT, class_count) if is_soft else labels
    options["class_weight"] = torch.ones(class_count) if has_class_weight else None
    if returns_stats:
        loss, _ = ts.linear_cross_entropy_with_stats(x, weight, target, bias, **options)
    else:
        loss = ts.linear_cross_entropy(x, weight, target, bias, **options)
    (2 * loss.sum()).backward()


def run_several_targets(class_count, dtype):
    x, weight, labels = make_head_inputs(class_count, dtype)
    ts.linear_log_probs(x, weight, labels[:, None].repeat(1, 3), exclude=EXCLUDE).log_prob.sum().backward()


def run_log_probs(class_count, dtype, *, feature_count=32, **options):
    ts.linear_log_probs(*make_head_inputs(class_count, dtype, feature_count), **options).entropy.sum().backward()


def run_divergence(class_count, dtype, **options):
    x, weight, _ = make_head_inputs(class_count, dtype)
    ts.linear_divergence(x, weight, x, weight, **options).backward()


def run_loss_on_logits(class_count, dtype):
    logits = make_parameter(ROW_COUNT, class_count, dtype=dtype)
    ts.cross_entropy(logits, torch.zeros(ROW_COUNT, dtype=torch.long)).backward()


def run_large_call(run_call, dtype, feature_count, **options):
    """Run a call with few rows on the schedule that it would get with many."""
    get_tuning = tuning.get_tuning
    with mock.patch.object(
        tuning, "get_tuning", lambda device: get_tuning(device)._replace(min_logits=0, max_float32_features=128)
    ):
        run_call(50257, dtype, feature_count=feature_count, **options)


def run_matmul_options(dtype, feature_count, **options):
    options |= dict(logit_scale=make_parameter(), label_offset=make_parameter(ROW_COUNT))
    run_large_call(run_loss, dtype, feature_count, **MATMUL_OPTIONS, **options)


def run_sgd_update():
    theta, dw, db = torch.ones(50), torch.ones(40), torch.ones(10)
    scalar = torch.ones(())
    sgd_update.apply_sgd_update(
        theta,
        theta.clone(),
        scalar,
        dw=dw,
        db=db,
        loss=scalar,
        row_count=8,
        learning_rate=scalar,
        momentum=0.9,
        weight_decay=0.1,
    )


# The prefixes "long" and "short" refer to `long_rows_kernel` and `short_rows_kernel`.
CASES = {
    "sgd_update": run_sgd_update,
    "long": lambda: run_loss(128256, BF16),
    "long_repeated": lambda: run_loss(128256, BF16),
    "long_chunks": lambda: run_loss(128256, BF16, chunk_size=4),
    "long_statistics": lambda: run_loss(128256, BF16, returns_stats=True),
    "long_softcap": lambda: run_loss(256000, F16, softcap=30.0),
    "long_other_softcap": lambda: run_loss(256000, F16, softcap=31.0),
    "long_smoothing": lambda: run_loss(50257, F32, has_bias=True, label_smoothing=0.1),
    "long_logits": lambda: run_loss_on_logits(50257, BF16),
    "long_all_options": lambda: run_loss(10000, BF16, has_class_weight=True, **ALL_OPTIONS),
    "long_soft_targets": lambda: run_loss(10001, F32, is_soft=True, has_class_weight=True, returns_stats=True),
    "long_float64": lambda: run_loss(10000, F64, has_bias=True),
    "long_log_probs": lambda: run_log_probs(128256, BF16, temperature=make_parameter(), logits_dtype=F32),
    "long_margin": lambda: run_loss(100000, BF16, logit_scale=make_parameter(), label_offset=make_parameter(ROW_COUNT)),
    "class_blocks": lambda: run_log_probs(128256, BF16, temperature=0.7, chunk_size=1),
    "forward_kl": lambda: run_divergence(128256, BF16),
    "mixture": lambda: run_divergence(50257, BF16, beta=0.5, temperature=make_parameter(), softcap=30.0),
    "short": lambda: run_loss(1000, BF16, has_bias=True),
    "short_all_options": lambda: run_loss(8192, F32, has_class_weight=True, **ALL_OPTIONS),
    "short_float64": lambda: run_loss(10, F64, has_bias=True),
    "few_classes": lambda: run_loss(10, F32, feature_count=784, has_bias=True),
    "few_classes_bfloat16": lambda: run_loss(10, BF16, feature_count=784, has_bias=True),
    "few_classes_all_options": lambda: run_loss(32, F16, feature_count=781, is_soft=True, **ALL_OPTIONS),
    "several_targets": lambda: run_several_targets(1000, BF16),
    "flash_exclude": lambda: run_large_call(run_loss, BF16, 64, exclude=EXCLUDE),
    "flash_64": lambda: run_large_call(run_loss, BF16, 64),
    "flash_128": lambda: run_large_call(run_loss, BF16, 128, has_bias=True),
    "flash_float32": lambda: run_large_call(run_loss, F32, 64, has_bias=True),
    "flash_smoothing": lambda: run_matmul_options(BF16, 50, label_smoothing=0.1),
    "exp_epilogue": lambda: run_large_call(run_loss, BF16, 768, has_bias=True),
    "recompute": lambda: run_large_call(run_log_probs, F16, 256, temperature=make_parameter()),
}
# The tests omit these cases, because each takes several seconds to compile.
EXTRA_CASES = {
    "flash_64_bias": lambda: run_large_call(run_loss, F16, 64, has_bias=True),
    "flash_128_softcap": lambda: run_matmul_options(F16, 128, softcap=30.0),
    "flash_128_smoothing": lambda: run_matmul_options(BF16, 128, label_smoothing=0.1),
    "flash_float32_128": lambda: run_large_call(run_loss, F32, 128, has_bias=True),
    "flash_float32_smoothing": lambda: run_matmul_options(F32, 100, label_smoothing=0.1),
    "exp_epilogue_256": lambda: run_large_call(run_loss, BF16, 256),
    "exp_epilogue_softcap": lambda: run_matmul_options(BF16, 300, softcap=30.0),
    "exp_epilogue_smoothing": lambda: run_matmul_options(BF16, 768, label_smoothing=0.1),
    "exp_epilogue_exclude": lambda: run_large_call(run_loss, BF16, 256, exclude=EXCLUDE),
    "flash_128_exclude": lambda: run_matmul_options(BF16, 128, exclude=EXCLUDE),
    "long_exclude": lambda: run_several_targets(50257, BF16),
    "recompute_64": lambda: run_large_call(run_log_probs, BF16, 64),
    "recompute_float32": lambda: run_large_call(run_log_probs, F32, 64, softcap=30.0),
}


def compile_case(case_name):
    """Run a case with each launch replaced by a compilation, and return the compiled kernels by hash."""
    compiled_kernels = {}

    def compile_kernel(config, program_count, arguments):
        compiled_kernel = config.kernel.warmup(grid=(program_count,), **arguments, **config.options)
        compiled_kernels[compiled_kernel.hash] = compiled_kernel

    with (
        mock.patch.object(launcher, "compile_and_launch", compile_kernel),
        mock.patch.object(kernels, "select_backend", return_value=gpu.BACKEND),
    ):
        (CASES | EXTRA_CASES)[case_name]()
    return compiled_kernels


def find_loops(sass):
    """Return the instructions of each loop in the machine code. A loop ends in a backward branch."""
    instructions = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", sass)}
    loops = []
    for end, text in instructions.items():
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        if branch and (start := int(branch[1], 16)) < end:
            loops.append([text for address, text in instructions.items() if start <= address <= end])
    return loops


def run_cuobjdump(compiled_kernel, option):
    environment = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(compiled_kernel.asm["cubin"])
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, path], text=True, env=environment, stderr=subprocess.DEVNULL
        )


def measure_resource_usage(compiled_kernel):
    report = run_cuobjdump(compiled_kernel, "--dump-resource-usage")
    usage = dict(
        kernel=compiled_kernel.name,
        register_count=int(re.search(r"REG:(\d+)", report)[1]),
        spilled_bytes=int(re.search(r"STACK:(\d+)", report)[1]),
        shared_memory_bytes=compiled_kernel.metadata.shared,
        has_atomics=bool(re.search(r"\b(atom|red)\.", compiled_kernel.asm["ptx"])),
        has_deferred_reductions="efficient_layout" in compiled_kernel.asm["ttgir"],
    )
    if compiled_kernel.name not in DISASSEMBLED_KERNELS:
        return usage
    sass = run_cuobjdump(compiled_kernel, "--dump-sass")
    loops = find_loops(sass)
    return usage | dict(
        barrier_count=len(re.findall(r"\bBAR\.", sass)),
        loop_instruction_counts=[len(loop) for loop in loops],
        has_sync_in_loop=any(re.search(r"\b(BAR|SHFL)\.", text) for loop in loops for text in loop),
        wgmma_count=len(re.findall(r"\bHGMMA\.", sass)),
        wgmma_wait_count=len(re.findall(r"\bWARPGROUP\.DEPBAR", sass)),
        vector_load_count=len(re.findall(r"\bLDG\S*\.128", sass)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, help="the compute capability, such as 90")
    parser.add_argument("case_names", nargs="*", help="keys of CASES or EXTRA_CASES; by default all of CASES")
    arguments = parser.parse_args()

    triton.runtime.driver.set_active(StubDriver(arguments.architecture))
    tuning.get_gpu_properties = lambda device: tuning.GpuProperties(divmod(arguments.architecture, 10), 132)
    with mock.patch("torch.cuda.device"), mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):
        reason = gpu.get_unavailable_reason(torch.device("cuda"))
    assert reason is None, reason

    seen_hashes, usage_by_case = set(), {}
    for case_name in arguments.case_names or CASES:
        compiled_kernels = compile_case(case_name)
        assert compiled_kernels, f"{case_name} launched no kernel"
        usage_by_case[case_name] = [
            measure_resource_usage(kernel) for key, kernel in compiled_kernels.items() if key not in seen_hashes
        ]
        seen_hashes.update(compiled_kernels)
    print(json.dumps(usage_by_case))


if __name__ == "__main__":
    main()
