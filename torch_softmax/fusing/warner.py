"""The warning that tells the user why a fused model materialises its logits, or why `fuse` has no effect."""

import inspect
import warnings
from typing import Any

TRL_ADVICE = "TRL's trainers bypass the head: TRL has its own chunked head, and does not need fuse."


class FusionWarner:
    """Issues at most one warning for a fused head.

    A call in eval mode may be inference, which needs no warning. The warning about such a call is therefore postponed
    until a backward pass shows that the model is being trained.

    Attributes:
        is_training: whether the latest call was in training mode, or backward has run through its fused loss.
        pending_message: the postponed warning about the latest call.
    """

    def __init__(self, model_name: str, head_name: str | None) -> None:
        self._subject = f"{model_name}, with the head {head_name!r}," if head_name else model_name
        self.has_warned = False
        self.is_training = True
        self.pending_message: str | None = None

    def begin_call(self, *, is_training: bool) -> None:
        self.is_training = is_training
        self.pending_message = None

    def record_backward(self, _grad_outputs: Any) -> None:
        """Stop postponing warnings about the latest call. This is a pre-hook on a fused loss's autograd node."""
        self.is_training = True

    def warn_materialized(self, reason: str, *, is_loss_fused: bool = False) -> None:
        """Warn that the logits are materialised. In eval mode, keep the call's first such warning as pending."""
        status = "fuses its loss, but" if is_loss_fused else "is not fused, and"
        # Users' warning filters may match "builds its logits", so that text must not change.
        message = f"{status} builds its logits as usual: {reason}"
        if self.is_training:
            self._warn_once(message)
        elif self.pending_message is None:
            self.pending_message = message

    def register_pending_warning_hook(self, node: Any) -> None:
        """Register a pre-hook on the autograd node `node` that issues the warning postponed in eval mode, if any."""
        message = self.pending_message
        if message is not None and node is not None and not self.has_warned:
            node.register_prehook(lambda _grad_outputs: self._warn_once(message))

    def warn_unfused(self, reason: str) -> None:
        """Warn that `fuse` has no effect, in a case where it is unknown whether the model materialises logits."""
        self._warn_once(f"is not fused: {reason}")

    def _warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"{self._subject} {message.rstrip()}", stacklevel=_get_user_stacklevel())


def _get_user_stacklevel() -> int:
    """Return the `stacklevel` of the innermost frame outside torch and this package."""
    stacklevel = 0
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_softmax"):
        frame = frame.f_back
        stacklevel += 1
    return stacklevel
