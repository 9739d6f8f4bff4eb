"""The reference cross-entropy: `F.cross_entropy` and autograd in float64, independent of torch_softmax."""

import torch
import torch.nn.functional as F


class LossAndGradients(list):
    """The loss, followed by the gradient of each input that requires one."""

    @property
    def loss(self):
        loss, *_ = self
        return loss

    @property
    def gradients(self):
        _, *gradients = self
        return gradients


def compute_logits(x, weight, bias=None, logit_scale=1.0, softcap=None):
    z = F.linear(x, weight, bias) * logit_scale
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def compute_eager_loss(x, weight, target, bias=None, *, logit_scale=1.0, softcap=None, **options):
    """Return plain PyTorch's loss, computed in the dtype of the inputs."""
    return compute_loss_from_logits(compute_logits(x, weight, bias, logit_scale, softcap), target, **options)


def compute_loss_from_logits(z, target, *, class_weight=None, z_loss=0.0, **options):
    """Return `F.cross_entropy` over the last dimension of `z`, plus the z-loss."""
    is_soft = target.shape == z.shape
    batch_shape = z.shape[:-1]
    z = z.reshape(-1, z.shape[-1])
    target = target.reshape(z.shape).to(z.dtype) if is_soft else target.reshape(-1).long()
    if class_weight is not None:
        class_weight = class_weight.to(z.dtype)
    loss = F.cross_entropy(z, target, class_weight, **options)
    if z_loss:
        loss = loss + _compute_z_loss(z, target, class_weight, z_loss, options)
    if options.get("reduction") == "none":
        return loss.reshape(batch_shape)
    return loss


def _compute_z_loss(z, target, class_weight, z_loss, options):
    """Return z_loss · logsumexp² of the valid rows, reduced as `F.cross_entropy` reduces its loss."""
    is_soft = target.shape == z.shape
    ignore_index = options.get("ignore_index", -100)
    reduction = options.get("reduction", "mean")
    is_valid = torch.ones(len(z), dtype=torch.bool) if is_soft else target != ignore_index
    penalties = z_loss * z.logsumexp(1).square() * is_valid
    if reduction == "none":
        return penalties
    if reduction == "sum":
        return penalties.sum()
    if is_soft or class_weight is None:
        return penalties.sum() / is_valid.sum()
    return penalties.sum() / class_weight[target[is_valid]].sum()


def compute_float64_loss(x, weight, target, bias=None, **options):
    """Return plain PyTorch's loss in float64, differentiable with respect to the original tensors."""
    if bias is not None:
        bias = bias.double()
    return compute_eager_loss(x.double(), weight.double(), target, bias, **options)


def requires_grad(value):
    """Return whether `value` is a tensor that requires a gradient."""
    return torch.is_tensor(value) and value.requires_grad


def compute_loss_and_gradients(function, tensors, grad_output=None, **options):
    """Return the `LossAndGradients` of `function(*tensors, **options)`. `grad_output` defaults to ones."""
    return differentiate_loss(function(*tensors, **options), tensors, grad_output)


def differentiate_loss(loss, inputs, grad_output):
    """Return `loss` and its gradient with respect to each of `inputs` that requires one."""
    leaves = [value for value in inputs if requires_grad(value)]
    if not leaves:
        return LossAndGradients([loss.detach()])
    grad_output = torch.ones_like(loss) if grad_output is None else grad_output.to(loss)
    return LossAndGradients([loss.detach(), *torch.autograd.grad(loss, leaves, grad_output)])


def compute_float64_reference(tensors, grad_output=None, **options):
    """Return the reference `LossAndGradients`. The gradients are not rounded to the dtypes of `tensors`."""
    float64_tensors = [to_float64_leaf(tensor) for tensor in tensors]
    return compute_loss_and_gradients(compute_eager_loss, float64_tensors, grad_output, **options)


def to_float64_leaf(value):
    """Return a floating-point tensor as a new float64 leaf, and any other `value` unchanged."""
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return value
    return value.detach().double().requires_grad_(value.requires_grad)
