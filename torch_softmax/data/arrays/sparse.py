"""Conversion of SciPy and torch sparse matrices to a validated SciPy CSR array, sorted and without duplicates."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ..dataset import DataError


def is_sparse_input(value: Any) -> bool:
    return hasattr(value, "tocsr") or (isinstance(value, torch.Tensor) and value.layout != torch.strided)


def is_saved_matrix(names: Container[str]) -> bool:
    """Return whether `names`, the keys of a .npz file, are those that `scipy.sparse.save_npz` writes."""
    return "format" in names and "shape" in names and "data" in names


def load_matrix(path: Path) -> Any:
    try:
        return scipy.sparse.load_npz(path)  # `load_npz` never unpickles
    except (NotImplementedError, TypeError) as error:
        raise ValueError(error) from error


def to_csr(source: str, x: Any) -> Any:
    """Return `x` as a canonical CSR array, which shares memory with `x` where possible. `x` is never modified."""
    if len(x.shape) != 2 or 0 in x.shape:
        raise DataError(
            f"{source}: x must have shape (rows, features) with no size 0, but its shape is {tuple(x.shape)}"
        )
    try:
        if isinstance(x, torch.Tensor):
            x = _from_torch(x.detach().cpu())
        if x.format in ("csr", "csc", "bsr"):  # sparse matmuls do not bounds-check the indices
            type(x)(x).check_format(full_check=True)
        x = scipy.sparse.csr_array(x)
    except (ValueError, RuntimeError) as error:
        raise DataError(f"{source}: x is not a valid sparse matrix ({error})") from error
    if x.dtype.kind not in "biuf":
        raise DataError(f"{source}: x must be real numbers, not {x.dtype}")
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def _from_torch(x: torch.Tensor) -> Any:
    if x.layout == torch.sparse_csr:
        return scipy.sparse.csr_array(
            (_get_stored_values(x), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape
        )
    x = x.to_sparse_coo().coalesce()
    return scipy.sparse.coo_array((_get_stored_values(x), tuple(x.indices().numpy())), x.shape)


def _get_stored_values(x: torch.Tensor) -> np.ndarray:
    values = x.values()
    return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
