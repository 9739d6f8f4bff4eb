"""Suspends fusing for a loop that materialises its logits in every step, and so would compute them twice."""

UNFUSED_CALL_COUNT = 100  # calls that return real logits, after two consecutive calls whose fused loss was redundant


class UnfusedFallback:
    """Counts the calls of a head that should return real logits, because recent calls materialised theirs."""

    def __init__(self) -> None:
        self._is_training = True
        self._last_redundant_call_index: int | None = None
        self._remaining_call_count = 0

    def begin_call(self, *, is_training: bool) -> None:
        """Reset on a switch between training and eval mode, since the two loops use their logits differently."""
        if is_training != self._is_training:
            self._is_training = is_training
            self._last_redundant_call_index = None
            self._remaining_call_count = 0

    def record_redundant_loss(self, call_index: int, *, has_warned: bool) -> None:
        """Record that a call's logits were materialised although its loss was fused, so fusing only added cost.

        Fusing is suspended if the same was true of the previous call.

        Args:
            call_index: the call's index among those that returned lazy logits.
            has_warned: whether the head has issued its warning. Fusing is suspended only if it has.
        """
        if self._last_redundant_call_index == call_index - 1 and has_warned:
            self._remaining_call_count = UNFUSED_CALL_COUNT
        self._last_redundant_call_index = call_index

    @property
    def is_fusing_suspended(self) -> bool:
        return self._remaining_call_count > 0

    def record_unfused_call(self) -> None:
        """Count one call that returns real logits because fusing is suspended."""
        self._remaining_call_count -= 1
