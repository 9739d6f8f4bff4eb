"""The teacher's logits and per-row buffers in a divergence."""

import torch
from torch import Tensor

from ..runtime import matmul, memory
from ..runtime.divergence_operands import make_teacher_operand, make_teacher_row_args
from ..runtime.records import (
    STATE_COLUMNS,
    STUDENT,
    TEACHER,
    DivergenceOperand,
    SavedForBackward,
)
from .row_state import RowState


class TeacherState:
    """The teacher's part of one forward or backward pass.

    `row_args` are the teacher's kernel arguments, and `student_row_args` the student's. Both include the `state` and
    `kl` buffers that a divergence kernel fills. If forward saved those values, backward passes them as `saved_state`
    and `saved_kl` instead.
    """

    def __init__(self, row_state: RowState, chunk_rows: int) -> None:
        inputs, schedule, saved = row_state.inputs, row_state.schedule, row_state.saved
        dtype = schedule.precision.teacher
        assert inputs.teacher_weight is not None and dtype is not None
        self._row_state = row_state
        self._weight = inputs.teacher_weight
        self._cast_weight: Tensor | None = None  # the teacher's W in the matmul dtype, cast on first use
        if saved is not None and saved.teacher_logits is not None:
            self._logits = saved.teacher_logits
        else:
            self._logits = memory.allocate_logits(chunk_rows, len(self._weight), dtype, like=inputs.x)

        student = row_state.row_args
        teacher = make_teacher_row_args(inputs, schedule.spec, student)
        if student.grad_scales is not None:
            teacher = teacher._replace(grad_scales=torch.zeros_like(student.grad_scales))
        if saved is not None and saved.kl is not None:
            self._kl = saved.kl
            self.student_row_args = student._replace(saved_kl=self._kl[STUDENT])
            self.row_args = teacher._replace(saved_state=saved.teacher_state, saved_kl=self._kl[TEACHER])
            return
        self._kl = row_state.losses.new_empty((2, row_state.row_count))
        states = row_state.losses.new_empty((2, row_state.row_count, len(STATE_COLUMNS)))
        self.student_row_args = student._replace(state=states[STUDENT], kl=self._kl[STUDENT], allows_partial_state=True)
        self.row_args = teacher._replace(state=states[TEACHER], kl=self._kl[TEACHER], allows_partial_state=True)

    def make_teacher_operand(self, row_range: slice, *, has_saved_logits: bool) -> DivergenceOperand:
        """Return the teacher's operand for the selected rows in `row_range`. Compute Wx unless `has_saved_logits`."""
        row_state = self._row_state
        logits = self._logits[: row_range.stop - row_range.start, : len(self._weight)]
        if not has_saved_logits:
            assert row_state.inputs.teacher_x is not None
            if self._cast_weight is None:
                self._cast_weight = memory.cast_weight_for_matmul(self._weight, logits.dtype)
            x = row_state.gather_rows(row_state.inputs.teacher_x, row_range).to(logits.dtype)
            matmul.compute_logits(row_state.schedule.backend.matmul, logits, x, self._cast_weight)
        return make_teacher_operand(logits, self.row_args.select_rows(row_range), row_state.schedule.spec)

    def add_to_saved(self, saved: SavedForBackward) -> SavedForBackward:
        """Return a copy of `saved` with the teacher's logits, and both models' states and KLs."""
        return saved._replace(
            state=self.student_row_args.state,
            teacher_logits=self._logits,
            teacher_state=self.row_args.state,
            kl=self._kl,
        )
