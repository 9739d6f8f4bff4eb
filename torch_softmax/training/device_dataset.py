"""Rows of a dataset as tensors on the device: cached there if they fit, and otherwise streamed in batches.

In shapes throughout `training`, N is a dataset's row count and n a batch's. D is the feature count, K the class
count, and F the number of models that train at once, which is one for each cross-validation fold.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.arrays.blocks import is_memory_mapped, is_sparse, iter_blocks
from ..runtime import memory
from ..runtime.memory import MIB
from .sparse_rows import SparseRows

# On the CPU, a memory-mapped x whose converted rows exceed this size is streamed rather than cached. On any device, a
# streamed batch has as many rows as fit in half this size as float32.
MAX_CACHED_MMAP_BYTES = 32 * MIB
MAX_CHUNK_LOGITS = 2**23  # the number of logits that may be materialised at once outside the fused loss
MMAP_GATHER_ROWS = 128  # rows to read before releasing mapped pages, since each read also maps the neighbouring rows


class Batch(NamedTuple):
    """Centred and scaled rows on the device, with their labels and weights."""

    x: Any  # (n, D), a tensor or `SparseRows`
    labels: Tensor  # (n)
    row_weights: Tensor | None  # (n)
    holdout_mask: Tensor | None = None  # (n, F): whether each row is held out from each of F cross-validation models

    @property
    def supports_fused_loss(self) -> bool:
        return self.holdout_mask is None and isinstance(self.x, Tensor)


@dataclass(frozen=True, kw_only=True)
class DeviceDataset:
    """The rows `(x[row_indices] - center) * scale`, with their labels and weights.

    The arguments `positions`, `mask` and `row_slice` index this dataset's rows, whereas `row_indices` indexes `x`.
    """

    x: Any  # the unconverted features of the source dataset, on the host
    row_indices: np.ndarray
    center: np.ndarray | None = None
    scale: np.ndarray | float = 1.0
    dtype: torch.dtype
    labels: Tensor  # on the device
    row_weights: Tensor | None = None
    holdout_mask: Tensor | None = None  # see `Batch`
    cached_x: Tensor | None = None  # the centred and scaled rows in `dtype`, if they are cached on the device

    @property
    def feature_count(self) -> int:
        return self.x.shape[1]

    @property
    def device(self) -> torch.device:
        return self.labels.device

    @property
    def model_count(self) -> int:
        """The number of models that train on this dataset at once: one for each cross-validation fold, or 1."""
        return 1 if self.holdout_mask is None else self.holdout_mask.shape[1]

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, row_slice: slice) -> "DeviceDataset":
        cached_x = _index_optional(self.cached_x, row_slice)
        return self._make_subset(row_slice, self.row_indices[row_slice], cached_x=cached_x)

    def filter_rows(self, mask: np.ndarray) -> "DeviceDataset":
        """Return the rows where `mask` is True, not cached on the device."""
        positions = torch.from_numpy(np.flatnonzero(mask)).to(self.device)
        return self._make_subset(positions, self.row_indices[mask], cached_x=None)

    def gather_rows(self, positions: Tensor) -> "DeviceDataset":
        """Return the rows at `positions`. Dense rows are cached on the device."""
        row_indices = self.row_indices[positions.cpu().numpy()]
        cached_x = self._load_rows(row_indices) if self.cached_x is None else self.cached_x[positions.to(self.device)]
        return self._make_subset(positions, row_indices, cached_x=cached_x)

    def sample_rows(self, max_row_count: int) -> "DeviceDataset":
        """Return a deterministic random sample of at most `max_row_count` rows, on which `to_batch` may be called."""
        if len(self) <= max_row_count and self.cached_x is not None:
            return self
        positions = np.sort(np.random.default_rng(0).permutation(len(self))[:max_row_count])
        return self.gather_rows(torch.from_numpy(positions).to(self.device))

    def with_holdout_mask(self, holdout_mask: Tensor) -> "DeviceDataset":
        return dataclasses.replace(self, holdout_mask=holdout_mask)

    def cache_on_device(self) -> "DeviceDataset":
        """Return the same rows, cached on the device if they fit."""
        if self.cached_x is not None or not self._can_cache():
            return self
        cached_x = memory.allocate_buffer((len(self), self.feature_count), self.dtype, like=self.labels)
        for start, raw_rows in iter_blocks(self.x, self.row_indices, MIB):
            row_slice = slice(start, start + len(raw_rows))
            if cached_x.is_cpu:
                self._convert_rows(raw_rows, out=cached_x[row_slice])
            else:
                cached_x[row_slice] = self._convert_rows(raw_rows)
        return dataclasses.replace(self, cached_x=cached_x)

    def to_batch(self) -> Batch:
        """Return all rows as one batch. `cached_x` must not be None."""
        assert self.cached_x is not None
        return Batch(self.cached_x, self.labels, self.row_weights, self.holdout_mask)

    def to_dense(self) -> Tensor:
        """Return the features as a new (N, D) tensor."""
        return self._load_rows(self.row_indices)

    def iter_batches(self) -> Iterator[Batch]:
        """Yield all rows in order. Streamed batches share a buffer, so each is valid only until the next is yielded."""
        if self.cached_x is not None:
            yield self.to_batch()
            return
        is_identity_transform = self.center is None and np.all(self.scale == 1)
        buffer = None
        for start, raw_rows in iter_blocks(self.x, self.row_indices, MAX_CACHED_MMAP_BYTES // 2):
            if is_identity_transform and raw_rows.flags.carray and f"torch.{raw_rows.dtype}" == str(self.dtype):
                x = torch.from_numpy(raw_rows)
            else:
                x = buffer = self._convert_rows(raw_rows, out=_index_optional(buffer, slice(len(raw_rows))))
            yield self._make_batch(x.to(self.device), slice(start, start + len(raw_rows)))

    def _make_subset(self, positions: slice | Tensor, row_indices: np.ndarray, **changes: Any) -> "DeviceDataset":
        return dataclasses.replace(
            self,
            row_indices=row_indices,
            labels=self.labels[positions],
            row_weights=_index_optional(self.row_weights, positions),
            holdout_mask=_index_optional(self.holdout_mask, positions),
            **changes,
        )

    def _make_batch(self, x: Any, row_slice: slice) -> Batch:
        return Batch(
            x,
            self.labels[row_slice],
            _index_optional(self.row_weights, row_slice),
            _index_optional(self.holdout_mask, row_slice),
        )

    def _can_cache(self) -> bool:
        size_bytes = len(self) * self.feature_count * self.dtype.itemsize
        if self.device.type == "cuda":
            return size_bytes <= torch.cuda.get_device_properties(self.device).total_memory // 2
        return size_bytes <= MAX_CACHED_MMAP_BYTES or not is_memory_mapped(self.x)

    def _load_rows(self, row_indices: np.ndarray) -> Tensor:
        """Return `x[row_indices]`, converted and on the device."""
        out = torch.empty((len(row_indices), self.feature_count), dtype=self.dtype)
        block_bytes = min(MIB, 4 * self.feature_count * MMAP_GATHER_ROWS) if is_memory_mapped(self.x) else MIB
        for start, raw_rows in iter_blocks(self.x, row_indices, block_bytes):
            self._convert_rows(raw_rows, out=out[start : start + len(raw_rows)])
        return out.to(self.device)

    def _convert_rows(self, raw_rows: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Return `(raw_rows - center) * scale` in `dtype`, on the CPU."""
        if out is None:
            out = torch.empty(raw_rows.shape, dtype=self.dtype)
        out_array = out.numpy()
        scale = np.asarray(self.scale, out_array.dtype)
        if self.center is None:
            np.multiply(raw_rows, scale, out=out_array, casting="same_kind")
            return out
        promoted_dtype = np.result_type(raw_rows.dtype, out_array.dtype)  # centre float64 values before rounding them
        np.subtract(raw_rows, self.center.astype(promoted_dtype), out=out_array, casting="same_kind")
        if np.any(self.scale != 1):
            out_array *= scale
        return out


def _index_optional(tensor: Tensor | None, index: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[index]


@dataclass(frozen=True, kw_only=True)
class SparseDeviceDataset(DeviceDataset):
    """A `DeviceDataset` whose `x` is a SciPy CSR array. Only `to_dense` converts `x` to a dense tensor."""

    max_batch_rows: int
    # The first call of `iter_batches` fills this list. In a copy by `dataclasses.replace`, the list starts empty.
    cached_batches: list[Batch] = dataclasses.field(default_factory=list, init=False)

    def __getitem__(self, row_slice: slice) -> DeviceDataset:
        if range(len(self))[row_slice] == range(len(self)):
            return self
        return super().__getitem__(row_slice)

    def gather_rows(self, positions: Tensor) -> DeviceDataset:
        return self._make_subset(positions, self.row_indices[positions.cpu().numpy()])

    def cache_on_device(self) -> DeviceDataset:
        return self  # `iter_batches` caches its batches

    def to_batch(self) -> Batch:
        return next(self.iter_batches()) if len(self) <= self.max_batch_rows else self._load_batch(slice(None))

    def to_dense(self) -> Tensor:
        """Return the scaled features as a new (N, D) tensor. `center` is not subtracted."""
        return torch.from_numpy(self.x[self.row_indices].toarray() * self.scale).to(self.device, self.dtype)

    def iter_batches(self) -> Iterator[Batch]:
        if not self.cached_batches:
            row_slices = (
                slice(start, start + self.max_batch_rows) for start in range(0, len(self), self.max_batch_rows)
            )
            self.cached_batches.extend([self._load_batch(row_slice) for row_slice in row_slices])
        return iter(self.cached_batches)

    def _load_batch(self, row_slice: slice) -> Batch:
        matrix = self.x[self.row_indices[row_slice]]
        matrix.data = matrix.data * (self.scale[matrix.indices] if isinstance(self.scale, np.ndarray) else self.scale)
        center = None if self.center is None else self.center * self.scale
        return self._make_batch(SparseRows(matrix, self.dtype, self.device, center), row_slice)


def make_device_dataset(
    x: Any,
    row_indices: np.ndarray,
    labels: np.ndarray,
    row_weights: np.ndarray | None = None,
    *,
    center: np.ndarray | None = None,
    scale: np.ndarray | float,
    dtype: torch.dtype,
    device: torch.device,
    logits_per_row: int,
) -> DeviceDataset:
    """Return the dataset of `row_indices`, not yet cached on the device.

    Args:
        x: a dense or sparse array. `labels` and `row_weights` have a value for each row of `x`.
        logits_per_row: the class count times the model count, which limits the size of a sparse batch.
    """
    fields: dict[str, Any] = {
        "x": x,
        "center": center,
        "dtype": dtype,
        "labels": torch.from_numpy(labels[row_indices]).to(device),
        "row_weights": None if row_weights is None else torch.from_numpy(row_weights[row_indices]).to(device, dtype),
    }
    if is_sparse(x):
        max_batch_rows = max(1, MAX_CHUNK_LOGITS // logits_per_row)
        return SparseDeviceDataset(row_indices=row_indices, scale=scale, max_batch_rows=max_batch_rows, **fields)
    return DeviceDataset(row_indices=row_indices, scale=scale, **fields)
