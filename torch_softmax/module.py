"""`SoftmaxLinear`: an `nn.Linear` that also computes its own cross-entropy."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .functional import linear_divergence, linear_log_probs, linear_topk
from .kernels.torch import cross_entropy
from .ops.dispatch import apply_temperature, dispatch_loss, gather_full_tensor, replicate_like
from .ops.topk import dispatch_topk
from .runtime import checks, memory, private_api
from .runtime.records import (
    LOSS_AND_STATS,
    LOSS_ONLY,
    STUDENT,
    LogProbs,
    LossInputs,
    LossOptions,
    Stats,
    get_accumulation_dtype,
)

_DEFAULT_OPTIONS = LossOptions()


class StatisticsObserver(Protocol):
    """Receives the statistics of some of a head's calls. `HeadMonitor` implements it."""

    def needs_stats(self) -> bool: ...
    def observe(self, loss: Tensor, stats: Stats, reduction: str, weight: Tensor) -> None: ...


def compute_observed_loss(observer: StatisticsObserver, inputs: LossInputs, options: LossOptions) -> Tensor:
    """Return the fused loss, and report it to `observer` with its statistics."""
    assert inputs.weight is not None
    weight = inputs.weight.view_as(inputs.weight)  # a hook on this view receives only this call's dW
    loss, stats = dispatch_loss(inputs._replace(weight=weight), options, LOSS_AND_STATS)
    assert stats is not None
    observer.observe(loss, stats, options.reduction, weight)
    return loss


class SoftmaxLinear(nn.Linear):
    """A softmax classification head, with `nn.Linear`'s parameters and `state_dict`.

    `head(x, target)` is the fused loss and `head(x)` the logits. The keywords are those of `linear_cross_entropy`, and
    are kept as attributes that may be changed between calls.

    >>> head = SoftmaxLinear(784, 10)
    >>> head(torch.rand(32, 784), torch.randint(10, (32,))).backward()
    >>> head.weight.grad.shape
    torch.Size([10, 784])
    """

    class_weight: Tensor | None
    ignore_index = _DEFAULT_OPTIONS.ignore_index
    reduction = _DEFAULT_OPTIONS.reduction
    label_smoothing = _DEFAULT_OPTIONS.label_smoothing
    logit_scale: float | Tensor  # no class default, which would shadow a Parameter of this name
    softcap = _DEFAULT_OPTIONS.softcap
    z_loss = _DEFAULT_OPTIONS.z_loss
    chunk_size = _DEFAULT_OPTIONS.chunk_size
    backend = _DEFAULT_OPTIONS.backend
    observer: StatisticsObserver | None = None
    _class_weight_off_meta: Tensor | None = None  # the values of `class_weight`, while that buffer is on meta

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias=bias, device=device, dtype=dtype)
        if unknown_names := options.keys() - set(LossOptions._fields):
            valid_names = ", ".join(["class_weight", *LossOptions._fields])
            raise TypeError(f"unknown options {sorted(unknown_names)}; the options are {valid_names}")
        for name, value in checks.check_options(LossOptions(**options))._asdict().items():
            setattr(self, name, value)
        self.register_buffer("class_weight", None, persistent=False)
        self._set_class_weight(class_weight)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # on meta, initialisation has no effect, but imports SymPy, which takes 0.5 s
            super().reset_parameters()

    def _set_class_weight(self, values: Tensor | None) -> None:
        if values is not None:
            values = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
            checks.check_per_class("class_weight", values, self.out_features)
            self.class_weight = values.to(self.weight.device)
            self._class_weight_off_meta = values if self.weight.is_meta else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply `fn`, and restore `class_weight`, which `to_empty` leaves uninitialised and `state_dict` omits."""
        values = self.class_weight
        values = self._class_weight_off_meta if values is not None and values.is_meta else values
        super()._apply(fn, recurse=recurse)
        if self.class_weight is not None and values is not None and self.class_weight is not values:
            self._set_class_weight(values.to(self.class_weight.dtype))
        return self

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, class_weight: Tensor | None = None, **options: Any) -> "SoftmaxLinear":
        """Return a head that shares the Parameters of `linear`, so that optimisers and tied weights keep working."""
        if not is_plain_linear(linear):
            raise TypeError(
                f"from_linear needs a plain nn.Linear, but this {type(linear).__name__} is not one: the head would "
                "skip its custom forward, forward hooks or computed weight"
            )
        if isinstance(linear, SoftmaxLinear):
            options = linear.options._asdict() | options
            class_weight = linear.class_weight if class_weight is None else class_weight
        head = cls(linear.in_features, linear.out_features, bias=False, device="meta", **options)
        head.weight = linear.weight
        head.bias = linear.bias
        head._set_class_weight(class_weight)
        return head.train(linear.training)

    def get_unchecked_options(self) -> LossOptions:
        """Return the loss options from the attributes, without checking them."""
        return LossOptions(
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            chunk_size=self.chunk_size,
            backend=self.backend,
        )

    @property
    def options(self) -> LossOptions:
        return checks.check_options(self.get_unchecked_options())

    def forward(
        self,
        x: Tensor,
        target: Tensor | None = None,
        *,
        label_offset: Tensor | None = None,
        exclude: Tensor | None = None,
        operation: Callable[[Tensor], Any] | None = None,
    ) -> Any:
        """Return the loss against `target` or, without one, the logits after `logit_scale` and `softcap`.

        `operation` is internal: if it is given, the result is `operation(x)`. Other methods use it to run their
        computation inside the module's call, after the pre-hooks and with the weight gathered by FSDP2.
        """
        if target is not None:
            return self.loss(x, target, self.get_unchecked_options(), label_offset, exclude)
        if label_offset is not None or exclude is not None:
            raise ValueError(
                f"{'exclude' if label_offset is None else 'label_offset'} needs a target, but target is None"
            )
        if operation is not None:
            return operation(x)
        weight = self.weight
        logits = F.linear(replicate_like(x, weight), weight, self.bias)
        if self.softcap is None and not isinstance(self.logit_scale, Tensor) and self.logit_scale == 1:
            return logits
        options, scale_tensor = apply_temperature(x, self.get_unchecked_options(), temperature=1.0)
        scales = None if scale_tensor is None else replicate_like(scale_tensor[STUDENT], logits)
        return cross_entropy.transform_logits(logits, options, scales)

    def loss(
        self,
        x: Tensor,
        target: Tensor,
        options: LossOptions,
        label_offset: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Tensor:
        """Return the fused loss, and report it to an observer that needs statistics. This skips the module hooks."""
        observer = self.observer
        if observer is not None and torch.compiler.is_compiling():
            # Leaving the graph avoids recompiling in each step.
            return torch.compiler.disable(self.loss)(x, target, options, label_offset, exclude)
        inputs = LossInputs(x, self.weight, self.bias, target, self.class_weight, label_offset, exclude=exclude)
        if observer is not None and observer.needs_stats():
            return compute_observed_loss(observer, inputs, options)
        loss, _ = dispatch_loss(inputs, options, LOSS_ONLY)
        return loss

    def log_probs(self, x: Tensor, target: Tensor, **options: Any) -> LogProbs:
        """Call `linear_log_probs` on this head. Omitted `options` default to the head's attributes."""
        inherited_names = "ignore_index", "logit_scale", "softcap", "chunk_size", "backend"

        def compute(x: Tensor) -> LogProbs:
            return linear_log_probs(
                x, self.weight, target, self.bias, **self._merge_with_defaults(inherited_names, options)
            )

        return self(x, operation=compute)

    def divergence(
        self, x: Tensor, teacher_x: Tensor, teacher_weight: Tensor, teacher_bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Call `linear_divergence` with this head as the student. Omitted `options` default to its attributes."""
        inherited_names = "reduction", "logit_scale", "softcap", "chunk_size", "backend"

        def compute(x: Tensor) -> Tensor:
            keywords = self._merge_with_defaults(inherited_names, options)
            return linear_divergence(x, self.weight, teacher_x, teacher_weight, self.bias, teacher_bias, **keywords)

        return self(x, operation=compute)

    def _merge_with_defaults(self, inherited_names: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in inherited_names}, **options}

    def predict_proba(self, x: Tensor) -> Tensor:
        """Return ŷ = softmax(z), with shape (..., K), in float32 or float64."""
        logits = self._compute_full_logits(x)
        return logits.softmax(-1, dtype=get_accumulation_dtype(logits.dtype))

    def topk(self, x: Tensor, k: int = 5, *, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's `k` largest probabilities and their classes, as `linear_topk` does."""
        if (
            type(self).forward is not SoftmaxLinear.forward
            or _has_custom_forward(self)
            or private_api.get_forward_hooks(self)
        ):
            return self._compute_topk_of_output(x, k, exclude)
        options = {name: getattr(self, name) for name in ("logit_scale", "softcap", "chunk_size", "backend")}
        return linear_topk(x, self.weight, k, self.bias, exclude=exclude, **options)

    @torch.no_grad()
    def _compute_topk_of_output(self, x: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        """Search the logits of module calls on chunks of rows, since a hook or a subclass may change those logits."""
        checks.check_top_count(k, self.out_features)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if exclude is not None:
            checks.check_class_list("exclude", exclude, x)
            exclude = exclude.reshape(len(rows), exclude.shape[-1])
        chunk_bytes = memory.CPU_BLOCK_BYTES if x.is_cpu else memory.GPU_CHUNK_BYTES
        chunk_rows = self.chunk_size or max(memory.MIN_CPU_CHUNK_ROWS, chunk_bytes // (4 * self.out_features))
        results = []
        for start in range(0, max(1, len(rows)), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            logits, chunk_exclude = self._compute_full_logits(rows[chunk]), None if exclude is None else exclude[chunk]
            options = LossOptions(backend=self.backend)
            results.append(dispatch_topk(logits, None, None, k, exclude=chunk_exclude, options=options))
        probabilities, indices = (torch.cat(tensors).view(*x.shape[:-1], k) for tensors in zip(*results))
        return probabilities, indices

    def _compute_full_logits(self, x: Tensor) -> Tensor:
        if "_fusion" in vars(self):  # set by `fuse`, after which `self(x)` may return lazy logits
            return gather_full_tensor(self(x, operation=functools.partial(type(self).forward, self)))
        return gather_full_tensor(self(x))

    def extra_repr(self) -> str:
        options = self.options._asdict()
        if isinstance(self.logit_scale, Tensor):
            options["logit_scale"] = "a tensor"  # reading its value could synchronise
        non_default_options = [
            f"{name}={value!r}" for name, value in options.items() if value != getattr(_DEFAULT_OPTIONS, name)
        ]
        return ", ".join([super().extra_repr(), *non_default_options])

    def __getstate__(self) -> dict[str, Any]:
        """Omit the observer, which holds an open file."""
        return {name: value for name, value in super().__getstate__().items() if name != "observer"}


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether calling `module` is known to compute `F.linear` on its own `weight` and `bias` Parameters."""
    return (
        isinstance(module, nn.Linear)
        and type(module).forward in (nn.Linear.forward, SoftmaxLinear.forward)
        and not _has_custom_forward(module)
        and isinstance(module.weight, nn.Parameter)
        and not private_api.get_forward_hooks(module)
    )


def _has_custom_forward(module: nn.Module) -> bool:
    """Return whether `module` has an instance attribute `forward` that anything other than `fuse` has set.

    `fuse` sets the attribute `_fusion`, and sets `forward` to a partial whose only argument is the previous instance
    attribute `forward`, or None if there was none.
    """
    forward = vars(module).get("forward")
    is_from_fuse = "_fusion" in vars(module) and getattr(forward, "args", ()) == (None,)
    return forward is not None and not is_from_fuse
