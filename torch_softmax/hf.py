"""`fuse` and `log_probs` for transformers models.

Such a model computes its loss inside `forward`, so in training its lazy logits need no copies of x, W and b.
Pickled models refer to `_FuseSettings` and `_run_fused_forward`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .fusing.context import ForwardContext, FusionState, LossFunction, thread_state
from .fusing.deferral import should_defer
from .fusing.head_patching import patch_head, register_head_call_check
from .fusing.head_search import count_head_classes
from .fusing.label_alignment import align_with_unshifted_labels, compute_aligned_log_probs
from .fusing.lazy import LazyLogits, materialize_logits
from .fusing.warner import TRL_ADVICE
from .fusing.wrapping import restore_on_exit, wrap_forward
from .migrations.pickles import make_module_getattr
from .runtime import checks, private_api
from .runtime.records import LogProbs, LossInputs, LossOptions

try:
    from transformers import PreTrainedModel
except ImportError as error:
    raise ImportError("torch_softmax.hf needs transformers: install torch-softmax with its hf extra") from error

__all__ = ["fuse", "log_probs"]
__getattr__ = make_module_getattr(__name__)

_DISCARDED_LOGITS_MESSAGE = (
    "hf.fuse discards the logits of a call with labels. For predictions and metrics, use eval mode and evaluation=False"
)


class _FuseSettings(NamedTuple):
    """The head's state and the arguments of `fuse`, in the model's `_fused` attribute. Pickles fix the field order."""

    fusion: FusionState
    evaluation: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0


def fuse[Model: nn.Module](
    model: Model, *, evaluation: bool = False, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> Model:
    """Modify `model` in place, so that it computes its training loss without materialising the logits, and return it.

    A call with labels in training mode then returns `logits=None`. Any other call with gradients enabled returns lazy
    logits, as under `torch_softmax.fuse`. If the loss cannot be fused, the model computes it as before, and warns once
    with the reason.

    Args:
        evaluation: whether a call with labels returns `logits=None` in eval mode too.
        label_smoothing, z_loss: as in `linear_cross_entropy`. They apply to every call with labels.
    """
    checks.check_options(LossOptions(label_smoothing=label_smoothing, z_loss=z_loss))
    language_model = _find_language_model(model)
    head = language_model.get_output_embeddings()
    fusion = FusionState.from_model(language_model, head)
    patch_head(head, fusion)
    language_model._fused = _FuseSettings(fusion, evaluation=evaluation, label_smoothing=label_smoothing, z_loss=z_loss)
    wrap_forward(language_model, _run_fused_forward)
    register_head_call_check(model)
    return model


def log_probs(
    model: nn.Module, *, temperature: float | Tensor = 1.0, logits_dtype: torch.dtype | None = None, **batch: Any
) -> LogProbs:
    """Return the results of `linear_log_probs` for a batch, each at its label's position. The model need not be fused.

    Args:
        temperature, logits_dtype: as in `linear_log_probs`.
        batch: the model's arguments, with `labels`. If it has `shift_labels` but no `labels`, the results are aligned
            with `shift_labels`.
    """
    needs_realignment = batch.get("labels") is not None and batch.get("shift_labels") is not None
    if batch.get("labels") is None:
        batch["labels"] = batch.get("shift_labels")  # the model computes a loss only if it has labels
    if (labels := batch["labels"]) is None:
        raise TypeError(
            "log_probs requires labels; for a causal model they are the input_ids, with -100 at positions to ignore"
        )
    language_model = _find_language_model(model)
    # This keyword passes through any wrapper such as DDP, and `_run_fused_forward` removes it.
    batch["log_probs_options"] = {"temperature": temperature, "logits_dtype": logits_dtype}
    if "_fused" in vars(language_model):
        results = model(**batch)
    else:
        with restore_on_exit(language_model), restore_on_exit(language_model.get_output_embeddings()):
            fuse(language_model)
            results = model(**batch)
    if not isinstance(results, LogProbs):
        raise RuntimeError(
            f"log_probs cannot intercept the loss of this {type(language_model).__name__}: its forward was replaced"
        )
    if needs_realignment:
        results = align_with_unshifted_labels(results, labels)
    label_count = labels.shape[-1]  # the results are longer if prompt tuning has prepended virtual tokens
    return LogProbs._make(values[..., -label_count:] for values in results)


def _find_language_model(model: nn.Module) -> Any:
    """Return the outermost transformers model in `model`, which may be a wrapper such as PEFT's or DDP."""
    language_model: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if language_model is None or language_model.get_output_embeddings() is None:
        raise TypeError(
            "model must be a transformers model with a language-model head, not "
            f"{type(language_model or model).__name__}; torch_softmax.fuse takes any model"
        )
    return language_model


def _run_fused_forward(model: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the model's original `forward`, in a `ForwardContext` if it will compute a loss that may be fused."""
    settings = vars(model).get("_fused")
    if settings is None or thread_state.has_forward_context:
        return forward(*args, **kwargs)
    log_probs_options = kwargs.pop("log_probs_options", None)
    labels = kwargs["labels"] if "labels" in kwargs else _get_positional_labels(model, args)
    needs_fused_loss = settings.label_smoothing > 0 or settings.z_loss > 0 or log_probs_options is not None
    discards_logits = model.training or settings.evaluation or log_probs_options is not None
    may_be_lazy = model.training or should_defer(model)
    if labels is None or not (discards_logits or needs_fused_loss or may_be_lazy):
        if may_be_lazy:
            _begin_forward(model, forward_context=None)
        return forward(*args, **kwargs)

    log_probs_results: list[LogProbs] = []

    def compute_loss(compute_fused_loss: LossFunction, inputs: LossInputs, options: LossOptions) -> Tensor:
        if log_probs_options is None:
            smoothing = settings.label_smoothing or options.label_smoothing
            return compute_fused_loss(inputs, options._replace(label_smoothing=smoothing, z_loss=settings.z_loss))
        loss_labels = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
        log_probs_results.append(compute_aligned_log_probs(inputs, options, loss_labels, **log_probs_options))
        return inputs.x.new_zeros(inputs.target.shape if options.reduction == "none" else ())

    forward_context = ForwardContext(compute_loss, returns_lazy_logits=may_be_lazy and not discards_logits)
    _begin_forward(model, forward_context)
    try:
        output = forward(*args, **kwargs)
    finally:
        _end_forward()
    output = _finalize_output(model, forward_context, output, discards_logits=discards_logits)
    if needs_fused_loss and not any(head_call.has_fused_loss for head_call in forward_context.head_calls):
        cause = settings.fusion.warner.pending_message  # the warning that eval mode has postponed, if any
        raise RuntimeError(
            "label_smoothing, z_loss and log_probs need a loss that can be fused; "
            + ("see the warning" if cause is None else f"this model {cause}")
        )
    return output if log_probs_options is None else log_probs_results[0]


def _get_positional_labels(model: Any, args: tuple[Any, ...]) -> Any:
    return dict(zip(_get_forward_parameter_names(type(model)), args)).get("labels") if len(args) > 1 else None


@torch.compiler.disable
def _get_forward_parameter_names(model_class: Any) -> list[str]:
    return list(inspect.signature(model_class.forward).parameters)[1:]


@torch.compiler.disable
def _begin_forward(model: Any, forward_context: ForwardContext | None) -> None:
    fusion: FusionState = model._fused.fusion
    fusion.begin_call(is_training=model.training)
    fusion.head_check.confirm_head()  # transformers identifies the head, so skip the check for a wrongly chosen layer
    fusion.was_head_called = False
    head = model.get_output_embeddings()  # PEFT, quantisation and `resize_token_embeddings` replace it
    if head is not None and count_head_classes(head) is not None:
        patch_head(head, fusion)
    thread_state.set_forward_context(forward_context)


@torch.compiler.disable
def _end_forward() -> None:
    thread_state.set_forward_context(None)


@torch.compiler.disable
def _finalize_output(model: Any, forward_context: ForwardContext, output: Any, *, discards_logits: bool) -> Any:
    """Return `output` with its lazy logits kept, materialised or replaced by None.

    If no loss was fused, this warns, unless the head or its lazy logits have already reported the cause.
    """
    fusion: FusionState = model._fused.fusion
    head_calls = forward_context.head_calls
    is_fused = any(head_call.has_fused_loss and not head_call.is_materialized for head_call in head_calls)
    has_head_returned_real_logits = fusion.was_head_called and not head_calls  # if so, the head issues any warning
    if not (is_fused or has_head_returned_real_logits) and fusion.warner.pending_message is None:
        fusion.warner.warn_unfused(f"its loss bypasses the head or F.cross_entropy. {TRL_ADVICE}")
    if not (is_fused and discards_logits):
        stays_lazy = forward_context.returns_lazy_logits and all(head_call.has_copies for head_call in head_calls)
        if not (is_fused and stays_lazy):
            output = private_api.map_instances(LazyLogits, materialize_logits, output)
    elif model.training or not hasattr(output, "logits"):
        output = private_api.map_instances(LazyLogits, lambda _: None, output)
    else:
        # `Trainer` reads the output as a dict, and would silently predict nothing without the item "logits". So only
        # the attribute is cleared. The item keeps the lazy logits, which raise an error if their values are read.
        vars(output)["logits"] = None
    for head_call in head_calls:
        head_call.forward_context = None
        # Lazy logits without copies of x, W and b would change with the weights, so reading them later is an error.
        is_still_valid = head_call.is_materialized or head_call.has_copies
        head_call.invalid_reason = None if is_still_valid else _DISCARDED_LOGITS_MESSAGE
    return output
