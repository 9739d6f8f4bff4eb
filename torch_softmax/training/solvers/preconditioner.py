"""The initial inverse Hessian of L-BFGS.

For centred features with covariance B, class k's block of the Hessian is close to cₖ·B + λ·I, where λ is the L2
strength, ŷₖ is the probability of class k, and cₖ is the mean of ŷₖ(1 − ŷₖ). One basis diagonalises both B and the
identity I, so it serves every class, every C and every stage of a fit. Shapes are for K classes and D features.

About half of cₖ comes from the rows of class k, and half from the other rows. The mean of the rows, weighted by
ŷₖ(1 − ŷₖ), therefore lies about halfway between the mean of all rows and the class's mean. That midpoint is the class's
anchor. Defining the class's bias as its logit at the anchor removes most of the coupling between its weights and its
bias.

For sparse features only the diagonal of B is used.
"""

import math

import torch
from torch import Tensor

from ..device_dataset import DeviceDataset, SparseDeviceDataset
from ..logits import compute_parameter_gradients, compute_training_weights
from ..parameters import HeadParameters, unpack_theta
from ..scaling import ColumnMoments

FULL_RANK_MAX_FEATURES = 2048  # with more features, only a principal subspace is whitened; its complement is scaled
SUBSPACE_RANK = 256
FLOAT64_COVARIANCE_MAX_FEATURES = 256  # up to this many features, the covariance is cheap to compute in float64
# The maximum float32 size of the row sample for the covariance, unless `SUBSPACE_RANK` rows already exceed it.
TARGET_SAMPLE_BYTES = 2**28


class Preconditioner:
    """The statistics of a dataset from which each `InverseHessian` is built.

    Attributes:
        class_priors: (K), each class's fraction of the total row weight.
        class_means: (K, D), each class's mean minus the mean of all rows.
        class_anchors: (K, D), the point at which each class's bias is defined.
        basis: (D, rank), the directions that diagonalise B and I; or None for sparse features.
        covariance_diagonal: the diagonal of B, expressed in `basis` if there is one.
        penalty_diagonal: the diagonal of I, expressed in `basis` if there is one.
        subspace: (D, rank), the orthonormal principal directions of the scaled features; or None for sparse
            features, or with at most `FULL_RANK_MAX_FEATURES` features.
        feature_scale: (D), the multiplier that converts the dataset's features to the scaled features. Dense only.
        complement_variance: (D), the variance of each scaled feature outside `subspace`. Dense only.
    """

    def __init__(self, dataset: DeviceDataset, moments: ColumnMoments, class_count: int, ridge: float) -> None:
        """`moments` describes `dataset`. `ridge` is a typical λ / cₖ, for which the basis is most accurate."""
        self.class_priors, self.class_means = _compute_class_statistics(dataset, class_count)
        self.center = torch.from_numpy(moments.mean).to(dataset.device, dataset.dtype)
        self.class_anchors = torch.add(self.center, self.class_means, alpha=0.5)
        variance = torch.from_numpy(moments.variance).to(dataset.device)
        self.subspace: Tensor | None = None
        self.basis: Tensor | None = None
        if isinstance(dataset, SparseDeviceDataset):  # a dense basis would cost more than the gradient
            self.covariance_diagonal = variance.to(dataset.dtype)
            self.penalty_diagonal = torch.ones_like(self.covariance_diagonal)
        else:
            self._compute_basis(dataset, variance, ridge)

    def _compute_basis(self, dataset: DeviceDataset, variance: Tensor, ridge: float) -> None:
        feature_count = dataset.feature_count
        scale = (variance + ridge).rsqrt()  # so that columns of very different magnitudes do not hurt the conditioning
        variance = variance * scale**2  # now the variance of the scaled features
        sample = _sample_scaled_rows(dataset, self.center, variance)
        shrinkage = 1e-5 if len(sample) == len(dataset) else min(0.5, 0.1 * feature_count / len(sample))

        if feature_count <= FULL_RANK_MAX_FEATURES:
            covariance = _estimate_covariance(sample, shrinkage)
            covariance.diagonal().copy_(variance)
            penalty = torch.diag(scale**2)
        else:
            self.subspace = _find_principal_subspace(sample)
            projected = (sample @ self.subspace).double()
            subspace = self.subspace.double()
            covariance = projected.T @ projected * (1 - shrinkage) + shrinkage * (subspace.T * variance) @ subspace
            penalty = (subspace.T * scale**2) @ subspace
            unexplained_fraction = 1 - covariance.trace() / variance.sum()
            variance = variance * unexplained_fraction.nan_to_num().clamp(min=0.02)  # now the part outside `subspace`

        # After whitening, covariance + ridge · penalty is the identity, so one rotation diagonalises both terms.
        whitening = _invert_cholesky_factor(covariance + ridge * penalty)
        eigenvalues, rotation = torch.linalg.eigh(whitening @ covariance @ whitening.T)
        basis = whitening.T @ rotation
        self.covariance_diagonal = eigenvalues.clamp(min=0).to(dataset.dtype)
        self.penalty_diagonal = (basis * (penalty @ basis)).sum(0).to(dataset.dtype)
        if self.subspace is not None:
            basis = self.subspace.double() @ basis
        self.basis = (scale[:, None] * basis).to(dataset.dtype)
        self.feature_scale = scale.to(dataset.dtype)
        self.complement_variance = variance.to(dataset.dtype)

    def make_inverse_hessian(self, softmax_curvature: float, l2_strength: float) -> "InverseHessian":
        """Return the inverse Hessian for Σ cₖ = `softmax_curvature` and λ = `l2_strength`."""
        return InverseHessian(self, softmax_curvature, l2_strength)


class InverseHessian:
    """H, the approximate inverse Hessian at one iteration.

    A vector may concatenate the classes of several models. H then applies to each model separately.
    """

    def __init__(self, preconditioner: Preconditioner, softmax_curvature: float, l2_strength: float) -> None:
        self.preconditioner = preconditioner
        self.softmax_curvature = softmax_curvature

        def compute_diagonal(covariance: Tensor, penalty: Tensor) -> Tensor:
            """Return the matrix whose row k is the diagonal of cₖ·B + λ·I."""
            priors = preconditioner.class_priors
            return torch.addr(penalty, priors, covariance, beta=l2_strength, alpha=softmax_curvature)

        self.diagonal = compute_diagonal(preconditioner.covariance_diagonal, preconditioner.penalty_diagonal)
        if preconditioner.subspace is not None:
            self.complement_diagonal = compute_diagonal(
                preconditioner.complement_variance, preconditioner.feature_scale**2
            )

    def multiply_vector(self, gradient: HeadParameters) -> Tensor:
        """Return H·`gradient` as a flat vector."""
        preconditioner = self.preconditioner
        basis = preconditioner.basis
        subspace = preconditioner.subspace
        anchors = preconditioner.class_anchors
        gradient = self._view_by_model(gradient)
        db = gradient.bias - gradient.bias.mean(1, keepdim=True)
        dw = gradient.weight - gradient.weight.mean(1, keepdim=True)
        dw.addcmul_(db[..., None], anchors, value=-1)  # the weight gradient when each bias is defined at its anchor

        weight = dw / self.diagonal if basis is None else (dw @ basis).div_(self.diagonal) @ basis.T
        if subspace is not None:
            complement = _project_out(dw * preconditioner.feature_scale, subspace).div_(self.complement_diagonal)
            weight.addcmul_(_project_out(complement, subspace), preconditioner.feature_scale)
        weight_dot_anchor = torch.mul(weight, anchors, out=dw).sum(2)  # reuses the memory of dw
        bias = torch.addcdiv(-weight_dot_anchor, db, preconditioner.class_priors, value=1 / self.softmax_curvature)

        # The loss is invariant to a shift of all classes, and the optimum has zero mean over the classes.
        result = weight.new_empty(weight.numel() + bias.numel())
        result_views = self._view_by_model(unpack_theta(result, bias.numel()))
        torch.sub(weight, weight.mean(1, keepdim=True), out=result_views.weight)
        torch.sub(bias, bias.mean(1, keepdim=True), out=result_views.bias)
        return result

    def compute_quadratic_form(self, gradient_delta: HeadParameters) -> Tensor:
        """Return yᵀHy for y = `gradient_delta`, at half the cost of computing Hy.

        A difference of gradients already has zero mean over the classes, so it is not centred here.
        """
        preconditioner = self.preconditioner
        weight, bias = self._view_by_model(gradient_delta)
        dw = torch.addcmul(weight, bias[..., None], preconditioner.class_anchors, value=-1)
        total = _sum_scaled_squares(dw if preconditioner.basis is None else dw @ preconditioner.basis, self.diagonal)
        if preconditioner.subspace is not None:
            complement = _project_out(dw * preconditioner.feature_scale, preconditioner.subspace)
            total += _sum_scaled_squares(complement, self.complement_diagonal)
        return total.add_(_sum_scaled_squares(bias, preconditioner.class_priors), alpha=1 / self.softmax_curvature)

    def _view_by_model(self, parameters: HeadParameters) -> HeadParameters:
        """Return views of shape (F, K, D) and (F, K), for F models."""
        class_count, feature_count = self.preconditioner.class_anchors.shape
        return HeadParameters(
            parameters.weight.view(-1, class_count, feature_count), parameters.bias.view(-1, class_count)
        )


def _sum_scaled_squares(values: Tensor, divisors: Tensor) -> Tensor:
    """Return Σ `values`² / `divisors`."""
    return values.flatten() @ (values / divisors).flatten()


def _project_out(vectors: Tensor, subspace: Tensor) -> Tensor:
    """Return the component of each vector that is orthogonal to the columns of `subspace`."""
    return vectors - vectors @ subspace @ subspace.T


def _sample_scaled_rows(dataset: DeviceDataset, center: Tensor, variance: Tensor) -> Tensor:
    """Return a matrix S of sampled rows, scaled so that SᵀS approximates the covariance of the scaled features.

    The correlations come from the sample. The diagonal of SᵀS is `variance`, which comes from all rows and is
    therefore accurate even for rare features.
    """
    target_row_count = max(8192, 8 * dataset.feature_count)
    max_row_count = max(SUBSPACE_RANK, TARGET_SAMPLE_BYTES // (4 * dataset.feature_count))
    batch = dataset.sample_rows(min(target_row_count, max_row_count)).to_batch()
    sample = batch.x - center
    if batch.row_weights is not None:
        sample *= batch.row_weights[:, None].sqrt()
    norms = sample.norm(dim=0).double()
    return sample.mul_(torch.where(norms > 0, variance.sqrt() / norms, 0).to(sample.dtype))


def _estimate_covariance(sample: Tensor, shrinkage: float) -> Tensor:
    """Return `sample.T @ sample` in float64, with the correlations of rare features shrunk by `shrinkage`.

    The correlations of rare features may be sampling noise. Other correlations are shrunk only by about as much as
    their rounding error, because two columns, such as a start time and an end time, may differ by 1e-4 of their
    standard deviation, and that difference may be predictive.
    """
    if sample.shape[1] <= FLOAT64_COVARIANCE_MAX_FEATURES:
        sample = sample.double()
    squares = sample.square()
    is_rare = 0.1 * squares.sum(0) < squares.amax(0)  # one row contributes over a tenth of the column's variance
    min_shrinkage = 10 * math.sqrt(sample.shape[1]) * torch.finfo(sample.dtype).eps + 1e-12
    column_factors = (1 - torch.where(is_rare, shrinkage, 0.0).double().clamp(min=min_shrinkage)).sqrt()
    return (sample.T @ sample).double() * torch.outer(column_factors, column_factors)


def _find_principal_subspace(sample: Tensor) -> Tensor:
    """Return (D, `SUBSPACE_RANK`) orthonormal directions, by power iteration from a random start."""
    generator = torch.Generator(sample.device).manual_seed(0)
    directions = sample.new_empty((sample.shape[1], SUBSPACE_RANK)).normal_(generator=generator)
    for _ in range(3):
        directions = torch.linalg.qr(sample.T @ (sample @ directions)).Q
    return directions


def _invert_cholesky_factor(matrix: Tensor) -> Tensor:
    """Return L⁻¹, where LLᵀ = `matrix`."""
    factor = torch.linalg.cholesky(matrix)
    identity = torch.eye(len(factor), out=torch.empty_like(factor))
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def _compute_class_statistics(dataset: DeviceDataset, class_count: int) -> tuple[Tensor, Tensor]:
    """Return each class's fraction of the total row weight, and each class's mean minus the mean of all rows."""
    row_weights = None if dataset.row_weights is None else dataset.row_weights.cpu().double()
    class_totals = dataset.labels.cpu().bincount(row_weights, class_count).to(dataset.device, dataset.dtype)
    feature_sums = class_totals.new_zeros((class_count, dataset.feature_count))
    for batch in dataset.iter_batches():
        if not isinstance(batch.x, Tensor):
            batch_row_weights = compute_training_weights(batch._replace(holdout_mask=None), dataset.dtype)
            weighted_one_hot = batch_row_weights.new_zeros((len(batch_row_weights), class_count)).scatter_(
                1, batch.labels[:, None], batch_row_weights
            )
            feature_sums += compute_parameter_gradients(batch.x, weighted_one_hot).weight
            continue
        for start in range(0, len(batch.x), 1024):
            row_slice = slice(start, start + 1024)
            x = batch.x[row_slice]
            if batch.row_weights is not None:
                x = x * batch.row_weights[row_slice, None]
            # Bit-exact resuming requires a deterministic operator, and that differs between the CPU and CUDA.
            if feature_sums.is_cpu:
                feature_sums.index_add_(0, batch.labels[row_slice], x)
            else:
                feature_sums.index_put_((batch.labels[row_slice],), x, accumulate=True)
    priors = (class_totals / class_totals.sum()).clamp(min=1e-9)
    means = feature_sums / class_totals.clamp(min=1e-30)[:, None] - feature_sums.sum(0) / class_totals.sum()
    return priors, means
