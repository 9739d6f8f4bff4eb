"""The records that pass between the public functions, the schedules and the kernels.

N is the number of rows in a call, n the number in a chunk, D the number of features and K the number of classes.
W and b are the weight and bias, and ŷ is the softmax. A row is ignored if its label equals `ignore_index`.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..formula import LogitScales, RowOutputs, RowRanks, SoftmaxState

# The column index of each field, in a tensor that stores one record per row.
OUTPUT_COLUMNS = RowOutputs._make(range(len(RowOutputs._fields)))
STATE_COLUMNS = SoftmaxState._make(range(len(SoftmaxState._fields)))
RANK_COLUMNS = RowRanks._make(range(len(RowRanks._fields)))
SCALE_COLUMNS = LogitScales._make(range(len(LogitScales._fields)))
STUDENT, TEACHER = 0, 1  # the rows of `LossInputs.scales`


class LossInputs(NamedTuple):
    """The tensors of a call. ops/dispatch.py flattens them to these shapes."""

    x: Tensor  # (N, D); or (N, K) logits, if there is no weight
    weight: Tensor | None  # (K, D)
    bias: Tensor | None  # (K)
    target: Tensor  # (N) contiguous int64 labels, or (N, K) soft targets
    class_weight: Tensor | None = None  # (K), contiguous, in the accumulation dtype
    label_offset: Tensor | None = None  # (N)
    scales: Tensor | None = None  # (1, 2) `LogitScales` that override those of the options; (2, 2) with a teacher
    # With a teacher the loss is a divergence, and the labels only mark the ignored rows.
    teacher_x: Tensor | None = None  # (N, the teacher's D)
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    # (N, M) int64: each row's excluded classes, distinct, ascending, without its targets, and padded with K.
    exclude: Tensor | None = None
    # (N, M) int64, −1 for an ignored entry: classes whose Wx + b and rank follow the columns of `RowStatistics`.
    target_classes: Tensor | None = None

    def select_rows(self, row_indices: Tensor) -> "LossInputs":
        """Select rows of `x` and `target` only. The other per-row inputs are left unchanged."""
        return self._replace(x=self.x.index_select(0, row_indices), target=self.target.index_select(0, row_indices))


class LossOptions(NamedTuple):
    """The loss options, as `linear_cross_entropy` documents them."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    logit_scale: Any = 1.0  # a tensor moves to `LossInputs.scales` before anything is planned
    softcap: float | None = None
    z_loss: float = 0.0
    chunk_size: int | None = None
    backend: str | None = None


class NeedsGrad(NamedTuple):
    """Which inputs require a gradient."""

    x: bool = False
    weight: bool = False
    bias: bool = False
    target: bool = False
    label_offset: bool = False
    scales: bool = False


class Gradients(NamedTuple):
    """The gradient of each input, or None if it requires none."""

    x: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    target: Tensor | None = None
    label_offset: Tensor | None = None
    scales: Tensor | None = None


NO_GRAD = NeedsGrad()
NO_GRADIENTS = Gradients()


class ClassShard(Protocol):
    """This process's part of a head that is sharded by class."""

    class_range: slice  # this shard's indices among the classes of all shards
    class_count: int  # over all shards

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every shard's `tensor`, stacked along a new first dimension."""


class DivergenceOptions(NamedTuple):
    """The options that only a divergence has."""

    beta: float
    logit_scale: float  # `teacher_logit_scale`
    softcap: float | None  # `teacher_softcap`


class RequestedOutputs(NamedTuple):
    """The outputs that a public function requests. `LossSpec` describes the fields."""

    returns_stats: bool = False
    returns_all_outputs: bool = False
    upcast_logits: bool = False
    divergence: DivergenceOptions | None = None


LOSS_ONLY = RequestedOutputs()
LOSS_AND_STATS = RequestedOutputs(returns_stats=True)


class LossSpec(NamedTuple):
    """The validated description of a call, apart from its tensors."""

    options: LossOptions
    dtype: torch.dtype  # the dtype of the logits in plain PyTorch, with autocast applied
    needs_grad: NeedsGrad = NO_GRAD
    returns_stats: bool = False  # whether `RowStatistics` are returned
    returns_state: bool = False  # whether `RowStatistics.state` is filled too
    shard: ClassShard | None = None
    returns_all_outputs: bool = False  # whether `LossResult.loss` holds all the (N, 4) differentiable `RowOutputs`
    upcast_logits: bool = False  # whether the logits of 16-bit operands stay in float32
    divergence: DivergenceOptions | None = None
    teacher_dtype: torch.dtype | None = None  # like `dtype`, for the teacher


class Stats(NamedTuple):
    """Detached statistics of each row. In an ignored row, `prediction` and `target_rank` are −1 and the others 0."""

    nll: Tensor  # −log ŷ[label], without class weights, smoothing or z-loss
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor
    target_rank: Tensor  # 0 exactly when the label is predicted; ties go to the lower class; K − 1 in a NaN row


class LogProbs(NamedTuple):
    """The result of `linear_log_probs`, with one value for each row in each field.

    `log_prob`, `entropy` and `logsumexp` are differentiable, and are 0 in an ignored row. `prediction` and
    `target_rank` are as in `Stats`. With M targets in each row, `log_prob` and `target_rank` have a value for each.
    """

    log_prob: Tensor  # log ŷ[label]
    entropy: Tensor
    logsumexp: Tensor
    prediction: Tensor
    target_rank: Tensor


class RowStatistics(NamedTuple):
    """Each row's `RowOutputs`, `RowRanks` and `SoftmaxState`, with one column for each field.

    With `LossInputs.target_classes`, a schedule's result has M more columns in `outputs` and in `ranks`.
    """

    outputs: Tensor  # (N, 4)
    ranks: Tensor  # (N, 2) int64
    state: Tensor | None  # (N, 7)

    @staticmethod
    def allocate(x: Tensor, row_count: int, spec: LossSpec, target_count: int = 0) -> "RowStatistics":
        """Return uninitialised buffers for `row_count` rows, on the device of `x`."""
        dtype = get_accumulation_dtype(spec.dtype)
        return RowStatistics(
            outputs=x.new_empty((row_count, len(OUTPUT_COLUMNS) + target_count), dtype=dtype),
            ranks=x.new_empty((row_count, len(RANK_COLUMNS) + target_count), dtype=torch.int64),
            state=x.new_empty((row_count, len(STATE_COLUMNS)), dtype=dtype) if spec.returns_state else None,
        )

    def to_stats(self) -> Stats:
        if self.ranks.shape[1] > len(RANK_COLUMNS):
            outputs, ranks = self.outputs[:, : len(OUTPUT_COLUMNS)], self.ranks[:, : len(RANK_COLUMNS)]
            stats = RowStatistics(outputs, ranks, state=None).to_stats()
            return stats._replace(target_rank=self.ranks[:, len(RANK_COLUMNS) :])
        _, nll, entropy, logsumexp = self.outputs.unbind(1)
        prediction, target_rank = self.ranks.unbind(1)
        return Stats(nll, entropy, logsumexp, prediction, target_rank)


class TopLogits(NamedTuple):
    """The k largest logits of each row, in descending order, after the scale and the soft cap."""

    values: Tensor  # (N, k), in the accumulation dtype
    indices: Tensor  # (N, k) int64
    sum_exp: Tensor  # (N): Σ exp(z − max z) over all the classes

    @property
    def logsumexp(self) -> Tensor:
        return self.values[:, 0] + self.sum_exp.log()

    @property
    def probabilities(self) -> Tensor:
        return (self.values - self.values[:, :1]).exp_().div_(self.sum_exp[:, None])


class RowSelection(NamedTuple):
    """The rows that a schedule processes."""

    row_count: int
    divisor: Tensor | float  # the denominator of the mean
    row_indices: Tensor | None = None  # None if every row is selected
    has_ignored: bool = False  # whether the selected rows may include ignored ones


class SavedForBackward(NamedTuple):
    """What a forward pass saves when it defers the gradients to backward."""

    # Wx of the last chunk, which backward overwrites. `GpuExpEpilogue` saves the exponentials here instead, and
    # `GpuFlash` their (n, D) product with W.
    logits: Tensor | None = None
    selection: RowSelection | None = None
    state: Tensor | None = None  # for the rows of `selection`, or for all rows if that is None
    teacher_logits: Tensor | None = None  # of the last chunk; backward reuses this buffer for the other chunks
    teacher_state: Tensor | None = None
    kl: Tensor | None = None  # (2, selected rows): the student's and the teacher's terms of the divergence
    row_summary: Tensor | None = None  # the `RowSummary` of each selected row; see kernels/gpu/matmul_softmax.py


class LossResult(NamedTuple):
    """The result of a schedule's forward pass."""

    loss: Tensor
    gradients: Gradients
    statistics: RowStatistics | None = None
    saved: SavedForBackward | None = None  # None unless the gradients are deferred


class RowKernelArgs(NamedTuple):
    """The arguments of a row kernel, apart from the logits.

    Float tensors other than `soft_targets` are contiguous, in the accumulation dtype.
    """

    class_count: int  # over all shards
    first_class: int = 0  # the class in the first column of the logits
    bias: Tensor | None = None  # (K)
    class_weight: Tensor | None = None  # (K)
    scales: Tensor | None = None  # (2) `LogitScales` to use; `options.softcap` only says whether there is a cap
    # Inputs:
    labels: Tensor | None = None  # (n) int64; with `soft_targets`, their argmax, used only for the ranks
    soft_targets: Tensor | None = None  # (n, K)
    label_offset: Tensor | None = None  # (n)
    label_logits: Tensor | None = None  # (n) each label's Wx + b, for ranking labels outside this class range
    exclude: Tensor | None = None  # (n, M), as in `LossInputs`: these classes have z = −inf and t = 0
    target_classes: Tensor | None = None  # (n, M), as in `LossInputs`
    target_logits: Tensor | None = None  # (n, M) their Wx + b, which kernels/torch/targets.py fills before the kernel
    grad_target_logits: Tensor | None = None  # (n, M) the gradient of `target_logits`, which that module applies
    row_weight: Tensor | float = 1.0  # (n), or one value for all: multiplies each row's gradient
    grad_outputs: Tensor | None = None  # (n, 4) gradients of the `RowOutputs`; if None, only the loss has a gradient
    saved_state: Tensor | None = None  # (n, 7); if given, the kernel computes only the gradient
    saved_kl: Tensor | None = None  # (n) forward's `kl`, which the divergence kernel needs along with `saved_state`
    # Outputs:
    losses: Tensor | None = None  # (n)
    outputs: Tensor | None = None  # (n, 4)
    state: Tensor | None = None  # (n, 7)
    ranks: Tensor | None = None  # (n, 2) int64
    target_ranks: Tensor | None = None  # (n, M) int64: the local classes that rank above each of `target_classes`
    kl: Tensor | None = None  # (n) this model's term of the divergence
    # Outputs of the gradient pass, which are initialised to zero and are not written in ignored rows:
    grad_scales: Tensor | None = None  # (n, 2); the soft cap's column is undefined without a cap
    grad_label_offset: Tensor | None = None  # (n); written only if the label is in this class range
    allows_partial_state: bool = False  # the fields of `state` that the loss does not use may be left undefined

    def select_rows(self, rows: slice | Tensor) -> "RowKernelArgs":
        """Return the arguments for a subset of the rows: views for a slice, and copies for a tensor of indices."""
        selected_fields: dict[str, Any] = {}
        for name in _PER_ROW_FIELDS:
            value = getattr(self, name)
            if isinstance(value, Tensor) and value.ndim > 0:
                selected_fields[name] = value[rows]
        return self._replace(**selected_fields)

    def select_classes(self, class_range: slice) -> "RowKernelArgs":
        """Return the arguments for a range of the classes. Soft targets are then no longer contiguous."""
        return self._replace(
            first_class=self.first_class + class_range.start,
            bias=None if self.bias is None else self.bias[class_range],
            class_weight=None if self.class_weight is None else self.class_weight[class_range],
            soft_targets=None if self.soft_targets is None else self.soft_targets[:, class_range],
        )

    @property
    def needs_full_state(self) -> bool:
        """Whether `exp_dot`, `label_prob_sum` and `label_dot` are needed. The loss alone does not use them."""
        is_full_state_requested = self.state is not None and not self.allows_partial_state
        return is_full_state_requested or self.outputs is not None or self.grad_outputs is not None


_PER_ROW_FIELDS = (
    *(
        "labels",
        "soft_targets",
        "label_offset",
        "label_logits",
        "row_weight",
        "grad_outputs",
        "saved_state",
        "saved_kl",
    ),
    *("losses", "outputs", "state", "ranks", "kl", "grad_scales", "grad_label_offset"),
    *("exclude", "target_classes", "target_logits", "grad_target_logits", "target_ranks"),
)


class CrossEntropyKernel(Protocol):
    def __call__(
        self, pre_bias_logits: Tensor, grad_logits: Tensor | None, row_args: RowKernelArgs, options: LossOptions, /
    ) -> None:
        """Read the (n, K) `pre_bias_logits`, which are Wx, and fill the output buffers of `row_args`.

        `grad_logits` receives the gradient with respect to Wx + b. It may be the same tensor as `pre_bias_logits`.
        """


class TopkKernel(Protocol):
    def __call__(
        self, top: TopLogits | None, pre_bias_logits: Tensor, k: int, row_args: RowKernelArgs, options: LossOptions, /
    ) -> TopLogits | None:
        """Return `top`, the result for the earlier classes or None, updated with a block of Wx. It may be overwritten.

        Return None if the kernel does not support the block. The caller then restarts with the torch kernel.
        """


class DivergenceOperand(NamedTuple):
    """One chunk of the student or of the teacher."""

    pre_bias_logits: Tensor  # (n, K) Wx
    row_args: RowKernelArgs
    options: LossOptions
    mixture_weight: float  # β for the teacher, and 1 − β for the student


class DivergenceKernel(Protocol):
    def __call__(self, student: DivergenceOperand, teacher: DivergenceOperand, grad_logits: Tensor | None, /) -> None:
        """Fill each operand's `state` unless it has `saved_state`; fill `kl` and `losses` unless it has `saved_kl`.

        `grad_logits` receives the gradient with respect to the student's Wx + b. It may be the student's logits.
        """


class Matmul(Protocol):
    def __call__(self, out: Tensor, a: Tensor, b: Tensor, /, *, add: bool) -> None:
        """Compute out = a @ b, or with `add` out += a @ b. All three have the same dtype."""


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def to_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` contiguous and in `dtype`, copying it only if necessary."""
    return tensor.contiguous() if tensor.dtype == dtype else tensor.to(dtype).contiguous()


def count_local_classes(inputs: LossInputs) -> int:
    """Return the number of classes in this process's shard."""
    return inputs.x.shape[1] if inputs.weight is None else inputs.weight.shape[0]


def count_classes(inputs: LossInputs, spec: LossSpec) -> int:
    """Return the number of classes over all shards."""
    return count_local_classes(inputs) if spec.shard is None else spec.shard.class_count
