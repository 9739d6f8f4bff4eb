"""The state of a fused head, of the model's current forward call, and of one call of the head."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..module import SoftmaxLinear, StatisticsObserver
from ..runtime.records import LossInputs, LossOptions
from .expression import LogitsExpression
from .fallback import UnfusedFallback
from .head_check import HeadCheck
from .warner import FusionWarner

LossFunction = Callable[[LossInputs, LossOptions], Tensor]


class FusionState:
    """The state of one fused head, in its `_fusion` attribute. A copy keeps only the constructor's arguments.

    Attributes:
        model_name: the name of the model's class.
        module_count: the number of modules in the model.
        head_name: the head's name in `model.named_modules()`.
        is_head_explicit: whether the caller of `fuse` chose the head.
        warner: issues the head's one warning about why it is not fused.
        head_check: checks that the head's output reaches a softmax loss.
        fallback: suspends fusing for a loop that materialises its logits in every step.
        observer: the head's `HeadMonitor`, if any. A `SoftmaxLinear` uses its own `observer` attribute instead.
        was_head_called: whether the head has run since this flag was last cleared.
        needs_predictions: whether fused losses should also compute each row's top class, for `argmax` to reuse.
        weight_copies: weak references to the copies of the weight that lazy logits and their losses hold.
        lazy_call_count: the number of calls that have returned lazy logits.
    """

    def __init__(
        self, model_name: str, module_count: int, head_name: str | None = None, is_head_explicit: bool = False
    ) -> None:
        self.model_name = model_name
        self.module_count = module_count
        self.head_name = head_name
        self.is_head_explicit = is_head_explicit
        self.warner = FusionWarner(model_name, head_name)
        self.head_check = HeadCheck(self.warner, is_head_explicit=is_head_explicit)
        self.fallback = UnfusedFallback()
        self.observer: StatisticsObserver | None = None
        self.was_head_called = False
        self.needs_predictions = False
        self.weight_copies: list[weakref.ref[Tensor]] = []
        self.lazy_call_count = 0

    @classmethod
    def from_model(
        cls, model: nn.Module, head: nn.Module | None = None, *, is_head_explicit: bool = False
    ) -> "FusionState":
        modules = dict(model.named_modules())
        head_name = next((name for name, module in modules.items() if module is head), None)
        return cls(type(model).__name__, len(modules), head_name, is_head_explicit=is_head_explicit)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusionState, (self.model_name, self.module_count, self.head_name, self.is_head_explicit)

    def begin_call(self, *, is_training: bool) -> None:
        self.warner.begin_call(is_training=is_training)
        self.fallback.begin_call(is_training=is_training)


def get_observer(head: Any) -> StatisticsObserver | None:
    """Return the observer (a `HeadMonitor`) of a fused head, or None if it has none."""
    if head is None:  # a call of `lazy_linear`
        return None
    return head.observer if isinstance(head, SoftmaxLinear) else head._fusion.observer


def set_fusion_state(head: nn.Module, fusion: FusionState) -> None:
    """Make `fusion` the state of `head`. If `head` is already fused, it keeps its observer."""
    if "_fusion" in vars(head):
        fusion.observer = vars(head)["_fusion"].observer
    for module in head.modules():  # an adapter may contain a head that is already patched, or a copy of one
        if module is head or "_fusion" in vars(module):
            vars(module)["_fusion"] = fusion


@dataclass
class ForwardContext:
    """One forward call of a model that computes its loss internally, as under `hf.fuse`.

    Attributes:
        compute_loss: takes the fused loss function and its arguments, and returns the value for the model's loss.
        returns_lazy_logits: whether lazy logits outlive the call. If not, they hold copies of x, W and b only if the
            head has a forward hook.
        head_calls: the calls of the head that have returned lazy logits.
    """

    compute_loss: Callable[[LossFunction, LossInputs, LossOptions], Tensor]
    returns_lazy_logits: bool
    head_calls: list["HeadCall"] = field(default_factory=list)


class _ThreadState(threading.local):
    forward_context: ForwardContext | None = None
    has_forward_context = False  # compiled code reads this, not `forward_context`, since a boolean is easy to guard on

    def set_forward_context(self, forward_context: ForwardContext | None) -> None:
        self.forward_context = forward_context
        self.has_forward_context = forward_context is not None


thread_state = _ThreadState()


class LossPredictions(NamedTuple):
    """The top class of each row, which the fused loss on `inputs` computed as a by-product."""

    inputs: LossInputs
    class_indices: Tensor  # −1 for a row that is ignored or has a NaN


class GatheredLoss(NamedTuple):
    """The latest `gather` of one log-probability a row, from which each row's logsumexp follows with no second pass."""

    expression: LogitsExpression
    labels: Tensor  # (..., 1)
    nll: Tensor


@dataclass(eq=False, slots=True)
class HeadCall:
    """One call of a fused head that returned lazy logits, shared by all the lazy logits that derive from them."""

    head: nn.Module | None  # None for a call of `lazy_linear`
    fusion: FusionState
    tensors: tuple[Tensor, ...]  # x, W and, if there is a bias, b
    forward_context: ForwardContext | None
    checkpoint: object | None  # the activation checkpoint in which the head ran
    call_index: int  # this call's index among the head's calls that returned lazy logits
    has_copies: bool  # whether `tensors` are private copies, which nothing else can modify
    lazy_tensors: list[weakref.ref[Any]] = field(default_factory=list)  # the `LazyLogits` that derive from the call
    loss_nodes: list[weakref.ref[Any]] = field(default_factory=list)  # the autograd nodes of its fused losses
    is_materialized: bool = False
    has_fused_loss: bool = False
    is_grad_fn_bypassed: bool = False  # whether a gradient goes directly to x, W and b, skipping the logits' `grad_fn`
    invalid_reason: str | None = None  # if set, materialising the logits raises an error with this message
    predictions: LossPredictions | None = None
    gathered_loss: GatheredLoss | None = None

    def record_bypass(self, result: Tensor) -> None:
        """Record that `result`, which treats the head's output as logits, was computed directly from x, W and b."""
        self.is_grad_fn_bypassed |= result.requires_grad
        self.fusion.head_check.confirm_head()
