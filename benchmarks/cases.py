"""The head shapes that the layer is benchmarked on, their random inputs, and our loss as a `LossFunction`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import torch_softmax as ts

OUR_METHOD = "torch_softmax"
IGNORE_INDEX = -100

# (x, weight, bias, labels) -> the mean loss, or a tuple that starts with it
LossFunction = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor | tuple]


class BenchmarkCase(NamedTuple):
    name: str
    row_count: int
    feature_count: int
    class_count: int
    dtype: str = "float32"
    # The inputs that require gradients: x, W (weight) and b (bias). "" times only a forward pass with `ts.Stats`.
    trainable: str = "xWb"
    ignored_fraction: float = 0.0  # the expected fraction of rows whose label is `IGNORE_INDEX`
    has_bias: bool = True
    softcap: float | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.row_count, self.feature_count, self.class_count

    def __str__(self) -> str:
        return f"{self.name} {self.shape} {self.dtype}"

    @property
    def gradient_bytes(self) -> int:
        element_counts = {
            "x": self.row_count * self.feature_count,
            "W": self.class_count * self.feature_count,
            "b": self.class_count,
        }
        trainable = self.trainable if self.has_bias else self.trainable.replace("b", "")
        return sum(element_counts[name] for name in trainable) * getattr(torch, self.dtype).itemsize

    def to_tiny(self) -> "BenchmarkCase":
        """Return this case with every size reduced to less than 80."""
        return self._replace(
            row_count=_shrink_size(self.row_count),
            feature_count=_shrink_size(self.feature_count),
            class_count=_shrink_size(self.class_count),
        )


def _shrink_size(size: int) -> int:
    return min(size, 64 + size % 16)  # preserves the alignment modulo 16


MNIST_MINIBATCH = BenchmarkCase("MNIST", 128, 784, 10, trainable="Wb")
MNIST_FULL_BATCH = MNIST_MINIBATCH._replace(row_count=60000)
MNIST_CASES = [MNIST_MINIBATCH, MNIST_MINIBATCH._replace(row_count=1024), MNIST_FULL_BATCH]
CNN_HEAD = BenchmarkCase("CNN head", 256, 512, 100)
LINEAR_PROBE = BenchmarkCase("linear probe", 4096, 2048, 1000, trainable="Wb")
GPT2 = BenchmarkCase("GPT-2", 2048, 768, 50257)
GPT2_FOR_GPU = BenchmarkCase("GPT-2", 8192, 768, 50257, dtype="bfloat16", trainable="xW", has_bias=False)
GPT2_PADDED = GPT2_FOR_GPU._replace(name="GPT-2, padded", class_count=50304)
LLAMA = BenchmarkCase("Llama 3", 4096, 4096, 128256, dtype="bfloat16", trainable="xW", has_bias=False)
GEMMA = BenchmarkCase("Gemma 2", 8192, 2304, 256000, dtype="bfloat16", trainable="xW", has_bias=False)
RECOMMENDER = BenchmarkCase("recommender", 16384, 64, 200000, dtype="bfloat16", trainable="xW", has_bias=False)
# The cases that have a speed target on a GPU, in docs/cuda.md.
TARGET_CASES = [
    RECOMMENDER,
    RECOMMENDER._replace(row_count=8192, feature_count=128, class_count=500000),
    RECOMMENDER._replace(row_count=8192, dtype="float32"),
    RECOMMENDER._replace(name="retrieval", row_count=8192, feature_count=256, class_count=100000),
    GPT2_FOR_GPU._replace(row_count=16384),
    LLAMA,
    MNIST_MINIBATCH._replace(dtype="bfloat16"),
    CNN_HEAD._replace(dtype="bfloat16"),
]

CASE_SUITES = {
    "few": [
        *MNIST_CASES,
        BenchmarkCase("odd", 131, 781, 11, trainable="Wb"),
        BenchmarkCase("odd", 1021, 801, 7, trainable="Wb"),
        BenchmarkCase("odd", 50001, 699, 13, trainable="Wb"),
    ],
    "large": [
        CNN_HEAD,
        LINEAR_PROBE,
        BenchmarkCase("retrieval head", 512, 256, 100000),
        GPT2,
        GPT2._replace(dtype="bfloat16"),
        BenchmarkCase(
            "fine-tuning, 60% ignored", 2048, 576, 49152, dtype="bfloat16", trainable="x", ignored_fraction=0.6
        ),
        GPT2._replace(name="evaluation with statistics", trainable=""),
    ],
    "gpu": [MNIST_FULL_BATCH, GEMMA, LLAMA._replace(name="Llama 3, 60% ignored", ignored_fraction=0.6)],
    "targets": TARGET_CASES,
    "small": [MNIST_MINIBATCH, CNN_HEAD, LINEAR_PROBE],
    "alignment": [GPT2_FOR_GPU, GPT2_PADDED],
    "softcap": [GEMMA._replace(name="Gemma 2, soft cap", row_count=4096, softcap=30.0)],
}


class HeadInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor

    def get_leaves(self) -> list[Tensor]:
        """Return the inputs that require gradients."""
        return [tensor for tensor in (self.x, self.weight, self.bias) if tensor is not None and tensor.requires_grad]

    def create_step(self, loss_function: LossFunction) -> Callable[[], list[Tensor]]:
        """Return a function that computes the loss and any required gradients, and returns them as a list.

        If no input requires a gradient, `loss_function` must return a tuple that starts with the loss.
        """
        x, weight, bias, labels = self.x, self.weight, self.bias, self.labels
        leaves = self.get_leaves()

        def run_forward() -> list[Tensor]:
            loss, *_statistics = loss_function(x, weight, bias, labels)
            return [loss]

        def run_forward_and_backward() -> list[Tensor]:
            loss = loss_function(x, weight, bias, labels)
            loss.backward()
            results = [loss]
            for leaf in leaves:
                results.append(leaf.grad)
                leaf.grad = None
            return results

        return run_forward_and_backward if leaves else run_forward


def make_random_inputs(case: BenchmarkCase, device: str) -> HeadInputs:
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)

    x = torch.randn(case.row_count, case.feature_count, device=device, dtype=dtype)
    x.requires_grad_("x" in case.trainable)

    weight = torch.randn(case.class_count, case.feature_count, device=device, dtype=dtype)
    weight *= case.feature_count**-0.5
    weight.requires_grad_("W" in case.trainable)

    bias = None
    if case.has_bias:
        bias = torch.randn(case.class_count, device=device, dtype=dtype, requires_grad="b" in case.trainable)

    labels = torch.randint(case.class_count, (case.row_count,), device=device)
    labels[torch.rand(case.row_count, device=device) < case.ignored_fraction] = IGNORE_INDEX
    return HeadInputs(x, weight, bias, labels)


def compute_fused_loss(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, **options) -> Tensor:
    return ts.linear_cross_entropy(x, weight, labels, bias, **options)


def compute_fused_loss_with_stats(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, ts.Stats]:
    return ts.linear_cross_entropy_with_stats(x, weight, labels, bias)
