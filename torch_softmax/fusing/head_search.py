"""Finds the layer of a model that computes its logits."""

import dis
import inspect
import itertools
from collections.abc import Mapping
from types import CodeType
from typing import Any, TypeGuard

from torch import Tensor, nn

from .linear_call import is_pointwise

# Of several tables whose weights a model reads, one with this many times the rows of every other is the head. The
# others are then typically position embeddings.
MIN_HEAD_TABLE_ROW_RATIO = 4
_CONVOLUTION_CLASSES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PRODUCT_NAMES = {"@", "matmul", "mm", "einsum", "linear"}


def find_head(model: nn.Module, head: nn.Module | str | None) -> nn.Module:
    """Return the submodule of `model` that `head` is or names, or the result of `_search_head` if `head` is None."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if head is None:
        return _search_head(model)
    if not isinstance(head, nn.Module | str):
        raise TypeError(f"head must be a module or its name, not {type(head).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(head, str):
        if head not in modules:
            last_names = list(_get_linear_layers(model))[-3:]
            raise ValueError(f"{type(model).__name__} has no module {head!r}; its last linear layers are {last_names}")
        return modules[head]
    if not any(module is head for module in modules.values()):
        raise ValueError(f"head is not a submodule of this {type(model).__name__}")
    return head


def count_head_classes(head: nn.Module) -> int | None:
    """Return the output size of a 1x1 convolution, of the last `nn.Linear` in `head` or of a 2-D `head.weight`."""
    if _is_pointwise_convolution(head):
        return _count_outputs(head)
    if linear_layers := list(_get_linear_layers(head).values()):
        return linear_layers[-1].out_features
    weight = getattr(head, "weight", None)
    return weight.shape[0] if isinstance(weight, Tensor) and weight.ndim == 2 else None


def is_lookup_table(module: nn.Module) -> TypeGuard[nn.Embedding]:
    """Return whether `module` is an `nn.Embedding`, other than a subclass whose own `forward` calls `F.linear`."""
    return isinstance(module, nn.Embedding) and not any(
        "linear" in code.co_names for code in _collect_forward_code(type(module))
    )


def find_embedding_owners(model: nn.Module, embedding: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each module of `model` that has a `forward` and contains `embedding`, with the embedding's name in it."""
    owners = []
    for name, module in model.named_modules(remove_duplicate=False):
        if module is embedding:
            for ancestor_name in _get_ancestor_names(name):
                ancestor = model.get_submodule(ancestor_name)
                if type(ancestor).forward is not nn.Module.forward:
                    owners.append((ancestor, name.removeprefix(ancestor_name).removeprefix(".")))
    return owners


def _get_layers(module: nn.Module, classes: Any) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, classes)}


def _get_linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return _get_layers(module, nn.Linear)


def _is_pointwise_convolution(layer: nn.Module) -> bool:
    return isinstance(layer, _CONVOLUTION_CLASSES) and is_pointwise(
        layer.kernel_size, layer.stride, layer.padding, layer.groups
    )


def _count_inputs(layer: Any) -> int:
    return layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels


def _count_outputs(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def _search_head(model: nn.Module) -> nn.Module:
    """Return the last linear layer, unless an embedding or a 1x1 convolution evidently comes after it."""
    names = _find_embedding_candidates(model) + _find_convolution_candidates(model) or _find_linear_candidates(model)
    if not names:
        raise ValueError(
            f"{type(model).__name__} has no nn.Linear, nn.Embedding or final 1x1 convolution that could be its head"
        )
    if len(names) > 1:
        raise ValueError(
            f"the head of {type(model).__name__} is ambiguous: it may be any of {names}. "
            f"Name the one that computes the logits, as fuse(model, head=NAME)"
        )
    head = model.get_submodule(names[0])
    if not isinstance(head, nn.Linear):
        return head
    # An adapter's low-rank layers are defined last, but the head is the wrapper that holds them and the adapted layer.
    return next(filter(_is_adapter, map(model.get_submodule, _get_ancestor_names(names[0]))), head)


def _find_linear_candidates(model: nn.Module) -> list[str]:
    layers = _get_linear_layers(model)
    if not layers:
        return list(_get_layers(model, nn.Embedding))  # the model may multiply by one in code that is not inspected
    name = list(layers)[-1]
    return [*_find_other_head_candidates(model, layers, name), name]


def _find_convolution_candidates(model: nn.Module) -> list[str]:
    """Return the names of the 1x1 convolutions that may end `model`, or none if its last linear layer may do so."""
    layers = _get_layers(model, (nn.Linear, *_CONVOLUTION_CLASSES))
    names = [name for name, layer in layers.items() if _is_pointwise_convolution(layer)]
    if not names:
        return []
    input_sizes = set(map(_count_inputs, layers.values()))
    is_defined_last = names[-1] == list(layers)[-1]
    class_count = _count_outputs(layers[names[-1]])
    feeds_other_layer = class_count in input_sizes
    if linear_layers := list(_get_linear_layers(model).values()):
        if feeds_other_layer or not is_defined_last or linear_layers[-1].out_features not in input_sizes:
            return []
    elif feeds_other_layer and not is_defined_last:
        return []
    candidate_names = {*_find_other_head_candidates(model, layers, names[-1]), names[-1]}
    if not feeds_other_layer:  # an auxiliary head has the same classes, and need not be the last layer of its branch
        candidate_names.update(name for name in names if _count_outputs(layers[name]) == class_count)
    return [name for name in names if name in candidate_names]


def _find_embedding_candidates(model: nn.Module) -> list[str]:
    """Return the names of the embeddings by whose weight `model` may multiply the output of its last linear layer."""
    linear_layers = list(_get_linear_layers(model).values())
    row_counts = {
        name: embedding.num_embeddings
        for name, embedding in _get_layers(model, nn.Embedding).items()
        if (not linear_layers or linear_layers[-1].out_features == embedding.embedding_dim)
        and any(itertools.starmap(_may_multiply_by_weight, find_embedding_owners(model, embedding)))
    }
    return [name for name, count in row_counts.items() if count * MIN_HEAD_TABLE_ROW_RATIO > max(row_counts.values())]


def _may_multiply_by_weight(owner: nn.Module, embedding_name: str) -> bool:
    """Return whether the `forward` of `owner`, with the methods that it names, reads that weight and has a matmul.

    Sizes cannot show this, since a classifier may have as many classes as its embedding has features.
    """
    attribute_name = embedding_name.rpartition(".")[2]
    reads_weight = has_product = False
    for code in _collect_forward_code(type(owner)):
        operands = [
            instruction.argval if isinstance(instruction.argval, str) else instruction.argrepr
            for instruction in dis.get_instructions(code)
        ]
        reads_weight |= (attribute_name, "weight") in itertools.pairwise(operands)
        has_product |= not _PRODUCT_NAMES.isdisjoint(operands)
    return reads_weight and has_product


def _collect_forward_code(module_class: type) -> list[CodeType]:
    """Return the code of `forward` and of the methods that it names, recursively, including calls through `super`."""
    codes = []
    pending, visited = ["forward"], {"forward"}
    while pending:
        name = pending.pop()
        for base_class in module_class.__mro__:
            if inspect.isfunction(method := vars(base_class).get(name)) and base_class is not nn.Module:
                codes.append(getattr(inspect.unwrap(method), "__code__", method.__code__))
                pending += set(codes[-1].co_names) - visited
                visited.update(codes[-1].co_names)
                if not {"super", name} <= set(codes[-1].co_names):
                    break
    return codes


def _is_adapter(module: nn.Module) -> bool:
    """Return whether `module` has a child with one of the names that PEFT gives to the layer that it wraps."""
    return any(name in ("base_layer", "original_module") for name, _ in module.named_children())


def _find_other_head_candidates(model: nn.Module, layers: Mapping[str, nn.Module], head_name: str) -> list[str]:
    """Return the names of the `layers`, other than `head_name`, that may be the last to run.

    Only a `Sequential` is known to run its children in the order of their definition. In any other container, the last
    layer of each other child is a candidate, unless its output size equals the input size of one of the `layers`.
    """
    input_sizes = set(map(_count_inputs, layers.values()))
    head = layers[head_name]
    if not isinstance(head, nn.Linear):
        input_sizes.discard(_count_outputs(head))  # another head may have the same classes
    elif head.out_features == 1:  # one output is unlikely to be logits: keep all candidates
        input_sizes.clear()
    layer_set = set(layers.values())
    candidate_names = []
    for ancestor_name in _get_ancestor_names(head_name):
        ancestor = model.get_submodule(ancestor_name)
        if _is_adapter(ancestor):
            break
        if isinstance(ancestor, nn.Sequential):
            continue
        for child_name, child in ancestor.named_children():
            child_modules = child.named_modules(prefix=f"{ancestor_name}.{child_name}".removeprefix("."))
            child_layers = {name: module for name, module in child_modules if module in layer_set}
            last_name = next(reversed(child_layers), head_name)
            if last_name != head_name and _count_outputs(child_layers[last_name]) not in input_sizes:
                candidate_names.append(last_name)
    return candidate_names


def _get_ancestor_names(name: str) -> list[str]:
    """Return the names of the modules that contain the module `name`, from the root ("") down to its parent."""
    components = name.split(".") if name else []
    return [".".join(components[:depth]) for depth in range(len(components))]
