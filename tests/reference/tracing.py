"""A way to run a call through the custom operator without the cost of `torch.compile`."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx


def call_traced(function, *tensors, **kwargs):
    """Trace `function` with fake tensors, which dispatches a loss to the custom operator, and run the graph."""
    tensor_kwargs = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}

    def call_with_flat_inputs(*inputs):
        return function(*inputs[: len(tensors)], **kwargs | dict(zip(tensor_kwargs, inputs[len(tensors) :])))

    inputs = *tensors, *tensor_kwargs.values()
    return make_fx(call_with_flat_inputs, tracing_mode="fake")(*inputs)(*inputs)
