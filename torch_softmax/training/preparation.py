"""Centring and scaling of a task's features for the solvers, and conversion of a solution back to raw features."""

__lazy_modules__ = ["scipy.sparse"]

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..data.arrays.blocks import is_sparse
from ..data.checks import check_size
from ..data.classes import NO_LABEL, match_classes
from ..module import SoftmaxLinear
from . import scaling
from .device_dataset import DeviceDataset, make_device_dataset
from .model import make_head
from .parameters import unpack_theta
from .scaling import ColumnMoments
from .task import TrainingTask

# On a small problem, float64, a tight tolerance and Newton steps have a negligible cost. A dense problem's size is
# rows × features × classes; see `is_small_problem` for a sparse problem's.
SMALL_PROBLEM_MAX_SIZE = 2**25
# The number of values that one L-BFGS iteration reads for each element of the weight matrix. With sparse features,
# these reads cost more than computing the gradient.
LBFGS_READS_PER_WEIGHT = 20


class PreparedData(NamedTuple):
    dataset: DeviceDataset  # the training rows, followed by the rows of the single holdout set if there is one
    train_row_count: int
    mean_row_weight: float  # the divisor that was applied to `dataset.row_weights`
    moments: ColumnMoments | None  # after centring and scaling; None for SGD without standardisation


def prepare_data(task: TrainingTask) -> PreparedData:
    """Return the task's rows with their centre, scale and dtype.

    Dense features are always centred for L-BFGS. The bias is not penalised, so centring does not change the optimum.
    """
    row_indices = task.normalization_indices
    row_weights = task.weights.combined  # sample weight times class weight

    center = None
    scale: np.ndarray | float = task.data.feature_scale  # the stored values' multiplier, such as 1/255 for pixels
    moments = None
    if task.standardize or task.solver == "lbfgs":
        raw_moments = scaling.compute_moments(task.x, row_indices, task.centering_weights)
        if task.standardize:
            scale = _compute_scale(task, row_indices, raw_moments)
        if task.solver == "sgd" or not is_sparse(task.x):  # L-BFGS's preconditioner handles uncentred sparse features
            center = _compute_center(task, row_indices, raw_moments)
        moments = raw_moments.apply_transform(center, scale)

    mean_row_weight = 1.0 if row_weights is None else float(row_weights[row_indices].mean())
    train_indices = task.train_indices
    dataset = make_device_dataset(
        task.x,
        np.concatenate([train_indices, task.holdout_indices]),
        task.labels,
        None if row_weights is None else row_weights / mean_row_weight,
        center=center,
        scale=scale,
        dtype=_select_dtype(task, moments),
        device=task.device,
        logits_per_row=task.class_count * max(1, task.fold_count),
    )
    return PreparedData(dataset, len(train_indices), mean_row_weight, moments)


def _compute_center(task: TrainingTask, row_indices: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return each column's mean over the rows not in `task.dominant_rows`, the rows with extreme values or weights.

    `moments` covers all of `row_indices`.
    """
    inlier_indices = np.setdiff1d(row_indices, task.dominant_rows, assume_unique=True)
    if len(inlier_indices) < len(row_indices):
        moments = scaling.compute_moments(task.x, inlier_indices, task.centering_weights)
    return moments.mean


def _compute_scale(task: TrainingTask, row_indices: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return each column's multiplier. `moments` covers all of `row_indices`, with `task.centering_weights`.

    Class weights never affect the scale, and with `standardize="auto"` neither do `task.outliers.excluded_outliers`.
    """
    is_auto = task.standardize == "auto"
    inlier_indices = row_indices
    if is_auto:
        inlier_indices = np.setdiff1d(row_indices, task.outliers.excluded_outliers, assume_unique=True)
    if len(inlier_indices) < len(row_indices) or task.settings.class_weight is not None:
        moments = scaling.compute_moments(task.x, inlier_indices, task.scaling_weights)
    if is_auto:
        return scaling.compute_auto_scale(task.x, inlier_indices, moments)
    return scaling.compute_standard_scale(task.x, inlier_indices, moments)


def is_small_problem(task: TrainingTask) -> bool:
    feature_count = task.x.shape[1]
    if is_sparse(task.x):
        reads_per_class = task.x.nnz + LBFGS_READS_PER_WEIGHT * feature_count
    else:
        reads_per_class = len(task.row_indices) * feature_count
    return reads_per_class * task.class_count <= SMALL_PROBLEM_MAX_SIZE


def _select_dtype(task: TrainingTask, moments: ColumnMoments | None) -> torch.dtype:
    if task.solver == "sgd" or moments is None:
        return torch.float32
    has_tight_tolerance = task.settings.tol is not None and task.settings.tol < 1e-7
    has_large_mean = (moments.mean**2 > 1e4 * (moments.variance + 1)).any()
    is_ill_conditioned = moments.variance.max() > 1e12 or has_large_mean or len(task.dominant_rows) > 0
    return torch.float64 if is_small_problem(task) or has_tight_tolerance or is_ill_conditioned else torch.float32


def prepare_validation_data(task: TrainingTask, train: DeviceDataset) -> DeviceDataset | None:
    """Return the user's validation set, if there is one, with the centre, scale and dtype of `train`."""
    val = task.val
    if val is None:
        return None
    x = val.x
    if task.nonempty_columns is not None:  # the training features are sparse
        x = scipy.sparse.csr_array(x)[:, task.nonempty_columns]
    elif is_sparse(x):
        # The training features are dense, so convert `x` too, or raise if it would exceed the memory limit.
        check_size(val.source, val.row_count * val.feature_count * x.dtype.itemsize)
        x = x.toarray()
    labels = match_classes(val, task.classes)
    class_weight = None if task.settings.class_weight is None else task.weights.class_weight
    # Pixels may be stored as bytes in one dataset, and as floats in [0, 1] in the other.
    feature_scale_ratio = val.feature_scale / task.data.feature_scale
    return make_device_dataset(
        x,
        np.flatnonzero(labels != NO_LABEL),
        labels,
        None if class_weight is None else class_weight[labels],
        center=None if train.center is None else train.center / feature_scale_ratio,
        scale=train.scale * feature_scale_ratio,
        dtype=train.dtype,
        device=task.device,
        logits_per_row=task.class_count,
    )


def export_head(task: TrainingTask, theta: Tensor, dataset: DeviceDataset) -> SoftmaxLinear:
    """Return a head for raw features, by folding the centre and scale of `dataset` into `theta`.

    The head is float32, or has the dtype of `theta` if `task.keep_float64` is set. If columns with large means would
    make float32 inaccurate, the head is instead float64 if `dataset` is centred, and has the dtype of `theta` if not.
    """
    weight, bias = unpack_theta(theta.cpu(), task.class_count)
    dtype = theta.dtype if task.keep_float64 else torch.float32
    if dataset.center is not None:
        weight = weight.double()
    weight = weight * torch.as_tensor(dataset.scale / task.data.feature_scale, dtype=weight.dtype)
    if dataset.center is not None:
        center = torch.from_numpy(dataset.center) * task.data.feature_scale
        bias = bias - weight @ center
        if (weight.abs() @ center.abs()).max() > 1e4:
            dtype = torch.float64
    elif bias.abs().max() > 1e4:
        dtype = theta.dtype
    if task.nonempty_columns is not None:  # restore the empty columns of sparse features, with zero weights
        full_weight = torch.zeros((task.class_count, task.data.feature_count), dtype=dtype)
        weight = full_weight.index_copy_(1, torch.from_numpy(task.nonempty_columns), weight.to(dtype))
    return make_head(weight.to(theta.device, dtype), bias.to(theta.device, dtype, copy=True))
