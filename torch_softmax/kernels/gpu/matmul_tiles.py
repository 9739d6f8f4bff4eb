"""Tiles of Wx that a kernel computes on the tensor cores, so that the logits never reach device memory.

A launch divides one dimension of the (n, K) logits into blocks, and the other into splits. Each program takes one block
and loops over the tiles of one split. Splits exist to give a GPU enough programs. Their results are added in a fixed
order, without atomics, so they are the same in every run.

The tensor cores multiply 16-bit values, so a float32 operand is split into bfloat16 *parts* that sum to it. Three parts
hold all its 24 bits, and a product then takes six matmuls. A 16-bit operand is its own only part.

Values with one element for each class are 1-D blocks. If a bias were loaded with shape (1, classes), the compiler would
convert the whole tile from the tensor cores' layout to the layout of that load.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common import IS_INTERPRETED, GpuKernelArgs, add_unfused, round_to_dtype, store_rounded
from .tiles import LogitTile, LogitTransform, apply_scales

PADDING_MULTIPLE = tl.constexpr(16)  # `memory.allocate_logits` pads each row to a multiple of this many elements


class MatmulArgs(NamedTuple):
    """One kernel argument that describes x, W and their tiles.

    Their tensor descriptors, which are None on a GPU without TMA, are separate arguments, as Triton 3.6 requires.
    """

    x_ptr: Any  # (parts, n, D), contiguous
    weight_ptr: Any  # (parts, `column_count`, D), contiguous
    row_count: int
    column_count: int  # the number of local classes
    split_size: int  # the number of classes, or of rows, in each split; a multiple of the tile's
    feature_count: Any  # constexpr, like the fields below
    block_rows: Any
    block_classes: Any
    block_features: Any  # if this is at least `feature_count`, a program loads its own block only once
    part_count: Any


class Block(NamedTuple):
    """Some rows of x, or some classes."""

    start: Any  # int64
    offsets: Any  # the indices are `start + offsets`, in which form the compiler folds most of an address
    mask: Any  # false for the indices that must not be accessed


class Partition(NamedTuple):
    """The part of the logits that one program processes."""

    block: Any  # its `Block` of rows, or of classes
    split_index: Any
    start: Any  # the range of the other dimension that its split covers
    stop: Any


@triton.jit
def make_block(start: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> Block:
    """Return `SIZE` consecutive indices from `start`, masked from `count` on."""
    offsets = tl.arange(0, SIZE)
    return Block(start=tl.cast(start, tl.int64), offsets=offsets, mask=offsets < count - start)


@triton.jit
def make_label_block(label_column: tl.tensor) -> Block:
    """Return the classes in `label_column`, masked where it is −1."""
    return Block(start=tl.cast(0, tl.int64), offsets=label_column.to(tl.int64), mask=label_column >= 0)


@triton.jit
def get_partition(matmul: MatmulArgs, count: tl.tensor, loop_count: tl.tensor, BLOCK_SIZE: tl.constexpr) -> Partition:
    """Return this program's block of `count` indices, and its split of the `loop_count` indices of the other dimension.

    Consecutive programs have the same split, so that they share its operand in the L2 cache.
    """
    block_count = tl.cdiv(count, BLOCK_SIZE)
    split_index = tl.program_id(0) // block_count
    start = split_index * matmul.split_size
    return Partition(
        block=make_block(tl.program_id(0) % block_count * BLOCK_SIZE, count, BLOCK_SIZE),
        split_index=split_index.to(tl.int64),
        start=start,
        stop=tl.minimum(start + matmul.split_size, loop_count),
    )


@triton.jit
def _get_feature_ptrs(matmul: MatmulArgs, matrix_ptr: tl.tensor, block: Block, first_feature: tl.tensor) -> tuple:
    features = tl.arange(0, matmul.block_features)[None, :]
    mask = block.mask[:, None]
    if matmul.feature_count % matmul.block_features != 0:
        mask = mask & (features < matmul.feature_count - first_feature)
    first_ptr = matrix_ptr + (block.start * matmul.feature_count + first_feature)
    return first_ptr + (block.offsets[:, None] * matmul.feature_count + features), mask


@triton.jit
def load_features(
    matmul: MatmulArgs, matrix_ptr: tl.tensor, block: Block, descriptor: tl.tensor_descriptor = None,
    first_feature: tl.tensor = 0,
) -> tl.tensor:  # fmt: skip
    """Load `matmul.block_features` features of a `block` of rows of a matrix with D columns. Masked entries are 0.

    With the matrix's `descriptor`, the tensor memory accelerator (TMA) loads them, and `block` must be
    contiguous.
    """
    if descriptor is None:
        ptrs, mask = _get_feature_ptrs(matmul, matrix_ptr, block, first_feature)
        values = tl.load(ptrs, mask, 0.0)
    else:
        values = descriptor.load([block.start.to(tl.int32), first_feature])
    return values


@triton.jit
def store_features(matmul: MatmulArgs, matrix_ptr: tl.tensor, block: Block, values: tl.tensor) -> None:
    ptrs, mask = _get_feature_ptrs(matmul, matrix_ptr, block, 0)
    store_rounded(ptrs, values, mask)


@triton.jit
def load_parts(
    matmul: MatmulArgs, parts_ptr: tl.tensor, count: tl.tensor, block: Block, descriptor: tl.tensor_descriptor
) -> tuple:
    """Return `load_features` of each part of x or W, which has `count` rows.

    With a `descriptor`, the rows of `block` from `count` on hold the start of the next part, and not zeros.
    """
    parts = ()
    for index in tl.static_range(matmul.part_count):
        part_block = Block(block.start + index * tl.cast(count, tl.int64), block.offsets, block.mask)
        part = load_features(matmul, parts_ptr, part_block, descriptor)
        parts = parts + (part,)  # type: ignore[assignment]
    return parts


@triton.jit
def split_into_parts(values: tl.tensor, dtype: tl.constexpr, PART_COUNT: tl.constexpr) -> tuple:
    """Return the parts of the float32 `values`, largest first. Only the last part is rounded."""
    parts = ()
    for _ in tl.static_range(PART_COUNT - 1):
        leading_bits = (values.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
        parts = parts + (leading_bits.to(dtype),)  # type: ignore[assignment]
        values -= leading_bits
    return parts + (round_to_dtype(values, dtype),)


@triton.jit
def split_operand_kernel(
    values_ptr: tl.tensor, parts_ptr: tl.tensor, size: int, PART_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    """Store the parts of `size` consecutive float32 values, as an array of shape (`PART_COUNT`, `size`)."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    parts = split_into_parts(tl.load(values_ptr + offsets, offsets < size, 0), tl.bfloat16, PART_COUNT)
    for index in tl.static_range(PART_COUNT):
        tl.store(parts_ptr + index * tl.cast(size, tl.int64) + offsets, parts[index], offsets < size)


@triton.jit
def _add_dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:
        # The interpreter cannot multiply bfloat16, and its float32 sums depend on the tile's shape, unlike a GPU's.
        product = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        accumulator += product.to(tl.float32)
    else:
        accumulator = tl.dot(a, b, accumulator)
    return accumulator


@triton.jit
def multiply_x_and_weight(x: tl.tuple, weight: tl.tuple, products: tl.tensor, IS_TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Return `products` + x @ Wᵀ, or + W @ xᵀ, from the parts of x and W. Both forms round in the same way.

    The terms are added from the smallest on, and those below float32's precision are omitted.
    """
    for order in tl.static_range(len(x) - 1, -1, -1):
        if order == 0 and len(x) > 1:  # an infinite operand has NaN in its smaller parts
            products = tl.where(tl.abs(products) < float("inf"), products, 0)
        for index in tl.static_range(order + 1):
            if IS_TRANSPOSED:
                products = _add_dot(weight[order - index], tl.trans(x[index]), products)
            else:
                products = _add_dot(x[index], tl.trans(weight[order - index]), products)
    return products


@triton.jit
def accumulate_matmul(tile: tl.tensor, operand: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Return `total` + `tile` @ `operand`, for a float32 `tile` and the parts of a tile of x or W."""
    tile_parts = split_into_parts(tile, operand[0].dtype, len(operand))
    # The tensor cores truncate their sums. Over thousands of tiles that would exceed a float32 operand's precision.
    result = total if len(operand) == 1 else tl.zeros_like(total)
    for order in tl.static_range(len(operand) - 1, -1, -1):
        for index in tl.static_range(order + 1):
            result = _add_dot(tile_parts[index], operand[order - index], result)
    if len(operand) > 1:
        result = add_unfused(result, total)
    return result


@triton.constexpr_function
def get_outer_stage_count(block_features: int, feature_count: int) -> int | None:
    """Return `num_stages` for a loop around `compute_products`, or None for the launch's value.

    If that function has its own loop, a value of 1 lets the outer loop's stores reuse the inner loop's shared memory.
    """
    return None if block_features >= feature_count else 1


@triton.jit
def compute_products(
    matmul: MatmulArgs, x: tl.tuple, row_block: Block, class_block: Block,
    x_descriptor: tl.tensor_descriptor, weight_descriptor: tl.tensor_descriptor,
) -> tuple:  # fmt: skip
    """Return the tile of Wx for the two blocks, and the parts of the tile of W.

    `x` is `load_parts` of `row_block`. It and the tile of W are meaningful only if a tile holds all the features, as
    it must for operands with several parts.
    """
    products = tl.zeros((row_block.offsets.shape[0], class_block.offsets.shape[0]), tl.float32)
    if matmul.block_features >= matmul.feature_count:
        weight = load_parts(matmul, matmul.weight_ptr, matmul.column_count, class_block, weight_descriptor)
        products = multiply_x_and_weight(x, weight, products, IS_TRANSPOSED=False)
    else:
        # The callers' loops are not flattened with this one: Triton 3.9 then omits a wait for the matmul's result.
        tl.static_assert(matmul.part_count == 1)
        weight = x
        for first_feature in range(0, matmul.feature_count, matmul.block_features):
            x_tile = load_features(matmul, matmul.x_ptr, row_block, x_descriptor, first_feature)
            weight_tile = load_features(matmul, matmul.weight_ptr, class_block, weight_descriptor, first_feature)
            products = _add_dot(x_tile, tl.trans(weight_tile), products)
    return products, weight


@triton.jit
def store_logit_tile(
    args: GpuKernelArgs, buffer_ptr: tl.tensor, row_stride: tl.tensor, descriptor: tl.tensor_descriptor,
    row_block: Block, class_block: Block, values: tl.tensor,
) -> None:  # fmt: skip
    """Store a tile in a buffer from `memory.allocate_logits`. With a `descriptor`, `row_block.mask` is not applied."""
    if descriptor is None:
        # Writing the rows' padding too allows 16-byte stores.
        padded_count = tl.cdiv(args.column_count, PADDING_MULTIPLE) * PADDING_MULTIPLE
        columns = class_block.start.to(tl.int32) + class_block.offsets
        row_ptrs = buffer_ptr + (row_block.start + row_block.offsets) * row_stride
        store_rounded(row_ptrs[:, None] + columns, values, row_block.mask[:, None] & (columns < padded_count))
    else:
        position = [row_block.start.to(tl.int32), class_block.start.to(tl.int32)]
        descriptor.store(position, round_to_dtype(values, descriptor.dtype))


@triton.jit
def make_label_tile(args: GpuKernelArgs, transform: LogitTransform, label_logit: tl.tensor) -> LogitTile:
    """Return each label's logit at each stage of `transform`, as 1-D blocks. `label_logit` is its Wx + b."""
    capped = apply_scales(args, label_logit, transform.scales)
    return LogitTile(unscaled=label_logit, capped=capped, z=capped + transform.label_offset)
