"""The peers: the baseline implementations of a linear head's cross-entropy, each with its best settings."""

import functools
import importlib.util

import torch
import torch.nn.functional as F
from cases import BenchmarkCase, LossFunction
from torch import Tensor


def compute_eager_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, softcap: float | None = None
) -> Tensor:
    logits = F.linear(x, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits, labels)


def compute_eager_loss_with_stats(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, ...]:
    logits = F.linear(x, weight, bias)
    logsumexp = logits.logsumexp(1)
    label_logit = logits.gather(1, labels[:, None])
    nll = logsumexp - label_logit[:, 0]
    probabilities = (logits - logsumexp[:, None]).exp()
    entropy = logsumexp - (probabilities * logits).sum(1)
    prediction = logits.argmax(1)
    target_rank = (logits > label_logit).sum(1)
    return nll.mean(), nll, entropy, logsumexp, prediction, target_rank


def make_torch_chunked_loss(chunk_size: int | None = None) -> LossFunction:
    if chunk_size is None:
        options = torch.nn.LinearCrossEntropyOptions()
    else:
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_size, chunking_method=None)

    def compute_loss(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        return F.linear_cross_entropy(x, weight, labels, linear_bias=bias, options=options)

    return compute_loss


def compute_liger_loss(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, **options) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    if not x.requires_grad:
        x = x.detach().requires_grad_()  # Liger computes dW only if it computes dx
    return liger_fused_linear_cross_entropy(x, weight, labels, bias=bias, **options)


def compute_cut_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, **options) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    if bias is not None:  # release 25.1.1 has no `bias` keyword, so it supports only heads without a bias
        options["bias"] = bias
    return linear_cross_entropy(x, weight, labels, **options)


def bind_softcap(loss: LossFunction, case: BenchmarkCase) -> LossFunction:
    return loss if case.softcap is None else functools.partial(loss, softcap=case.softcap)


def get_eager_loss_function(case: BenchmarkCase) -> LossFunction:
    """Return the plain PyTorch implementation of `case`."""
    return bind_softcap(compute_eager_loss, case) if case.trainable else compute_eager_loss_with_stats


def get_available_peers(case: BenchmarkCase, device: str, *, include_compiled: bool) -> dict[str, LossFunction]:
    """Return the peers that are installed and support the options of `case`, keyed by name."""
    peers = {"eager": get_eager_loss_function(case)}
    if include_compiled:
        peers |= _make_compiled_peers(case)
    if not case.trainable:  # only plain PyTorch computes the statistics
        return peers
    if case.softcap is None and hasattr(F, "linear_cross_entropy"):
        peers |= _make_chunked_peers(case)
    if device == "cuda":
        peers |= _make_triton_peers(case)
    return peers


def _make_compiled_peers(case: BenchmarkCase) -> dict[str, LossFunction]:
    from torch._inductor import config

    torch.compiler.reset()
    peers = {"compile": torch.compile(get_eager_loss_function(case), dynamic=False)}
    if hasattr(config, "auto_chunker") and case.class_count >= 1000 and case.trainable:
        options = {"auto_chunker.enable": True}
        peers["compile, auto-chunker"] = torch.compile(get_eager_loss_function(case), dynamic=False, options=options)
    return peers


def _make_chunked_peers(case: BenchmarkCase) -> dict[str, LossFunction]:
    peers = {"torch chunked": make_torch_chunked_loss()}
    for max_chunk_size in 512, 4096:
        chunk_size = min(case.row_count, max_chunk_size)
        peers[f"torch chunked, {chunk_size} rows"] = make_torch_chunked_loss(chunk_size)
    return peers


def _make_triton_peers(case: BenchmarkCase) -> dict[str, LossFunction]:
    peers = {}
    if importlib.util.find_spec("liger_kernel"):
        peers["Liger"] = compute_liger_loss
        # By default a chunk of Liger's logits takes no more memory than `x`, which gives 128 rows for Llama 3.
        peers["Liger, chunk_mem_const=16"] = functools.partial(compute_liger_loss, chunk_mem_const=16)
        peers["Liger, one chunk"] = functools.partial(compute_liger_loss, chunk_mem_const=case.class_count)
    if importlib.util.find_spec("cut_cross_entropy"):
        peers["Cut CE"] = compute_cut_cross_entropy  # by default it skips the gradient's smallest blocks
        peers["Cut CE, exact"] = functools.partial(compute_cut_cross_entropy, filter_eps=None)
    return {name: bind_softcap(loss, case) for name, loss in peers.items()}
