"""Sparse feature matrices on the device, and their matmuls with dense matrices."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class CsrMatrix(NamedTuple):
    """A matrix in compressed sparse row format."""

    row_offsets: Tensor  # the start of each row in `values`, followed by the end of the last row
    column_indices: Tensor
    values: Tensor

    def multiply_dense(self, dense: Tensor) -> Tensor:
        """Return the matmul of this matrix with `dense`."""
        # Each output row is a weighted sum of rows of `dense`, which is what `embedding_bag` computes. Unlike torch's
        # sparse tensors, `embedding_bag` is a stable API, and sums in a deterministic order on the CPU and on CUDA.
        return F.embedding_bag(
            self.column_indices,
            dense.contiguous(),
            self.row_offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


class SparseRows:
    """The (n, D) features of a sparse batch. Their transpose is built on first use, since only gradients need it."""

    def __init__(self, matrix: Any, dtype: torch.dtype, device: torch.device, center: np.ndarray | None) -> None:
        """Copy `matrix`, a SciPy CSR array, to `device`.

        Subtracting `center` would make `matrix` dense, so `logits.py` corrects each matmul's result for it instead.
        """
        self.center = None if center is None else torch.from_numpy(center).to(device, dtype)
        self.shape = matrix.shape
        self.dtype = dtype
        self.device = device
        self._matrix = matrix
        self.csr = self._copy_to_device(matrix)

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def transposed_csr(self) -> CsrMatrix:
        return self._copy_to_device(self._matrix.tocsc())

    def _copy_to_device(self, matrix: Any) -> CsrMatrix:
        """Return a CSR `matrix` on the device. For a CSC `matrix`, the result is the transpose."""
        index_dtype = torch.int32 if matrix.nnz < 2**31 else torch.int64
        return CsrMatrix(
            row_offsets=torch.from_numpy(matrix.indptr).to(self.device, index_dtype),
            column_indices=torch.from_numpy(matrix.indices).to(self.device, index_dtype),
            values=torch.from_numpy(matrix.data).to(self.device, self.dtype),
        )
