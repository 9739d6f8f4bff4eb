"""Checks, in the first backward pass, that the output of the layer that `fuse` chose reaches a softmax loss.

The search for the head is a heuristic. Lazy logits intercept the operations on them, but cannot detect that they are
unused, and a small head returns ordinary tensors. Inspecting the autograd graph works in both of those cases.
"""

import enum
import re
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..runtime import private_api
from .warner import FusionWarner

MAX_CHECK_ATTEMPTS = 8  # up to this many calls of the head schedule the check, since some may have no backward pass
_WRONG_HEAD_ADVICE = (
    "If another layer or an embedding's weight computes the logits, name that module: fuse(model, head=NAME). If they "
    "are hidden @ weight.T for any other weight, or outside forward, compute them with lazy_linear(hidden, weight). "
)
_METADATA_KEY = "torch_softmax.head_check"
# Patterns for the names of autograd nodes. `ExpBackward` covers a hand-written softmax.
_SOFTMAX_NODE_PATTERN = re.compile(r"Softmax|Logsumexp|CrossEntropy|ExpBackward")
_MATMUL_NODE_PATTERN = re.compile(r"(Mm|mm|Mv|mv|Dot|Convolution|Cdist|EuclideanDist)Backward|Attention")


class _CheckStatus(enum.Enum):
    PENDING = enum.auto()
    FINISHED = enum.auto()  # the check has run, or another warning has made it unnecessary
    CONFIRMED = enum.auto()  # the layer's output is known to be used as logits


class HeadCheck:
    """The check of one fused head. `is_head_explicit` says whether the caller of `fuse` chose that layer."""

    def __init__(self, warner: FusionWarner, *, is_head_explicit: bool) -> None:
        self._warner = warner
        self._is_head_explicit = is_head_explicit
        self._status = _CheckStatus.PENDING
        self._attempt_count = 0

    @property
    def is_needed(self) -> bool:
        """Whether the current call of the head should call `schedule_in_backward`."""
        return self._status is _CheckStatus.PENDING and self._attempt_count < MAX_CHECK_ATTEMPTS

    def confirm_head(self) -> None:
        """Record that the layer's output is used as logits, which makes the check and the advice unnecessary."""
        self._status = _CheckStatus.CONFIRMED

    def mark_finished(self) -> None:
        if self._status is _CheckStatus.PENDING:
            self._status = _CheckStatus.FINISHED

    def get_wrong_head_advice(self) -> str:
        """Return the remedy for a wrong choice of head, or "" if the choice is known to be right."""
        return "" if self._status is _CheckStatus.CONFIRMED else _WRONG_HEAD_ADVICE

    def schedule_in_backward(self, output_node: Any) -> None:
        """Schedule the check for the head's output whose `grad_fn` is `output_node`.

        The check is a pre-hook. If the output is unused, `output_node` never runs, so the hook is also registered on
        the nodes that computed the head's inputs. Nothing is scheduled during a backward pass, a `torch.func`
        transform or tracing.
        """
        if (
            output_node is None
            or private_api.is_in_backward()
            or private_api.is_transform_active()
            or private_api.is_tracer_active()
        ):
            return
        self._attempt_count += 1
        output_node.metadata[_METADATA_KEY] = self

        pending, visited = [output_node], {output_node}
        while pending:
            node = pending.pop()
            if node.next_functions:  # skip a parameter's node, which would keep the hook after this graph is freed
                node.register_prehook(self._check_graph)
            unvisited = {input_node for input_node, _ in node.next_functions if input_node is not None} - visited
            visited |= unvisited
            pending += unvisited

    def _check_graph(self, _grad_outputs: Any) -> None:
        # Gradients are enabled in a backward pass with create_graph=True, as for a gradient penalty. Skip that pass,
        # since the training loss's backward pass comes later.
        if self._status is not _CheckStatus.PENDING or torch.is_grad_enabled():
            return
        softmax_flags = self._collect_softmax_flags()
        if not softmax_flags and self._is_head_explicit:  # a model with several heads may train them alternately
            return
        self.mark_finished()
        if True not in softmax_flags:
            advice = self.get_wrong_head_advice()
            self._warner.warn_unfused(
                f"in the first backward pass, the output of that layer reached no softmax loss. {advice}"
            )

    def _collect_softmax_flags(self) -> set[bool]:
        """Return a flag for each path from the running backward pass's roots to the head's output, as a set.

        A flag is True if the output reaches a softmax on that path, with no matmul in between. The set is empty if the
        output is unused. A custom autograd function counts as a softmax. So does a non-scalar root, since the caller
        may have computed its gradient from a softmax.
        """
        roots = private_api.get_backward_roots()
        if not roots:  # backward was started from C++, so nothing is known
            return {True}
        pending = [(node, not is_scalar) for node, is_scalar in roots]
        visited = set(pending)
        softmax_flags = set()
        while pending:
            node, feeds_softmax = pending.pop()
            if node.metadata.get(_METADATA_KEY) is self:
                softmax_flags.add(feeds_softmax)
            if isinstance(node, BackwardCFunction) or _SOFTMAX_NODE_PATTERN.search(node.name()):
                feeds_softmax = True
            elif _MATMUL_NODE_PATTERN.search(node.name()):
                feeds_softmax = False
            unvisited = {(input_node, feeds_softmax) for input_node, _ in node.next_functions if input_node is not None}
            pending += unvisited - visited
            visited |= unvisited
        return softmax_flags
