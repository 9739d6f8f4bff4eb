"""The register tiles from which the kernels build their matmuls.

Each tile keeps up to TILE_ROWS x TILE_VECTORS accumulators in vector registers. The dot and outer tiles take a matrix
as an array of row pointers, so rows need no gathering. No tile reads or writes past the end of a row, although
`accumulate_outer_tile` requires its output rows to be padded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .pointers import I32, I64
from .simd import (
    REGISTER_COUNT,
    SimdVector,
    emit_bounded_load,
    emit_bounded_store,
    emit_masked_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_vector_pointer,
)

TILE_ROWS = 6
TILE_VECTORS = REGISTER_COUNT // 8  # 12 of 16 registers, or 24 of 32, hold accumulators
UNROLL_FACTOR = 4  # steps along k between the prefetches of `run_micro_kernel`


def _emit_size_switch(builder: Any, size: Any, emit_case: Callable[[int], None], *, max_size: int = TILE_ROWS) -> None:
    """Emit a switch on the run-time `size`, with one unrolled `emit_case(n)` for each n from 1 to `max_size`."""
    end_block = builder.append_basic_block()
    switch = builder.switch(size, end_block)
    for case in range(1, max_size + 1):
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit_case(case)
        builder.branch(end_block)
    builder.position_at_end(end_block)


def _emit_accumulators(
    builder: Any, vector_ir: Any, row_count: int, vector_count: int = TILE_VECTORS
) -> list[list[Any]]:
    """Return a matrix of zeroed stack slots, which LLVM promotes to registers."""
    return [
        [cgutils.alloca_once_value(builder, vector_ir(None)) for _ in range(vector_count)] for _ in range(row_count)
    ]


def _emit_row_pointer(builder: Any, rows: Any, index: Any) -> Any:
    return builder.load(builder.gep(rows, [index]))


def _emit_load(builder: Any, row: Any, column: Any, vector_ir: Any) -> Any:
    return builder.load(emit_vector_pointer(builder, row, column, vector_ir), align=1)


def _emit_horizontal_sums(builder: Any, vectors: list[Any]) -> Any:
    """Return a short vector whose lane i is the sum of the lanes of `vectors[i]`.

    Reducing them in pairs takes a third of the instructions of reducing each separately.
    """

    def add_halves(a: Any, b: Any, segment_length: int) -> Any:
        """Add the second half of each segment of `segment_length` lanes in `a` and `b` to its first half."""
        lane_count = a.type.count if a is b else 2 * a.type.count
        low_lanes = [lane for lane in range(lane_count) if lane % segment_length < segment_length // 2]
        index_ir = ir.VectorType(I32, len(low_lanes))
        low_halves = builder.shuffle_vector(a, b, index_ir(low_lanes))
        high_halves = builder.shuffle_vector(a, b, index_ir([lane + segment_length // 2 for lane in low_lanes]))
        return builder.fadd(low_halves, high_halves)

    segment_length = vectors[0].type.count
    while segment_length > 1:
        pairs = zip(vectors[::2], vectors[1::2]) if len(vectors) > 1 else zip(vectors, vectors)
        vectors = [add_halves(a, b, segment_length) for a, b in pairs]
        segment_length //= 2
    if len(vectors) == 1:
        return vectors[0]
    # With two-lane vectors, the TILE_VECTORS sums span two vectors, so concatenate them.
    sum_count = 2 * vectors[0].type.count
    return builder.shuffle_vector(vectors[0], vectors[1], ir.VectorType(I32, sum_count)(list(range(sum_count))))


@intrinsic
def store_dot_tile(
    _: Any,
    out: Any,
    out_stride: Any,
    left_rows: Any,
    right_rows: Any,
    right_row_count: Any,
    row_length: Any,
    prefetch_row: Any,
) -> Any:
    """Compute out[i·out_stride + j] = left_rows[j] · right_rows[i], for j < TILE_VECTORS and i < `right_row_count`.

    Each row has `row_length` elements. The loop also prefetches that many elements of `prefetch_row`.
    """
    vector_ir = SimdVector(out.dtype).llvm_type

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        out, out_stride, left_rows, right_rows, right_row_count, row_length, prefetch_row = operands
        left_pointers = [_emit_row_pointer(builder, left_rows, I64(j)) for j in range(TILE_VECTORS)]
        last_vector_index = builder.sdiv(builder.sub(row_length, I64(1)), I64(vector_ir.count))

        def load_full(row: Any, column: Any) -> Any:
            return _emit_load(builder, row, column, vector_ir)

        def load_tail(row: Any, column: Any) -> Any:
            return emit_masked_load(builder, row, column, row_length, vector_ir)

        def emit_tile(row_count: int) -> None:
            accumulators = _emit_accumulators(builder, vector_ir, row_count)
            right_pointers = [_emit_row_pointer(builder, right_rows, I64(i)) for i in range(row_count)]

            def emit_step(vector_index: Any, load: Callable[[Any, Any], Any]) -> None:
                column = builder.mul(vector_index, I64(vector_ir.count))
                values = [load(row, column) for row in left_pointers]
                emit_prefetch(builder, prefetch_row, column)
                for row, slots in zip(right_pointers, accumulators):
                    factor = load(row, column)
                    for value, slot in zip(values, slots):
                        builder.store(emit_multiply_add(builder, value, factor, builder.load(slot)), slot)

            emit_step(last_vector_index, load_tail)
            with cgutils.for_range(builder, last_vector_index) as loop:
                emit_step(loop.index, load_full)
            for i, slots in enumerate(accumulators):
                sums = _emit_horizontal_sums(builder, [builder.load(slot) for slot in slots])
                out_pointer = emit_vector_pointer(builder, out, builder.mul(out_stride, I64(i)), sums.type)
                builder.store(sums, out_pointer, align=1)

        _emit_size_switch(builder, right_row_count, emit_tile)

    return types.none(out, types.int64, left_rows, right_rows, types.int64, types.int64, prefetch_row), codegen


def _make_outer_tile(*, accumulate: bool) -> Any:
    """Return one of two intrinsics that sum outer products over s < `input_row_count`, for i < `out_row_count`:

        accumulate_outer_tile:  out_rows[i] += Σ factors[i·factor_stride + s] · input_rows[s]
        store_outer_tile:       out_rows[i]  = Σ factors[s·factor_stride + i] · input_rows[s]

    Both cover up to TILE_VECTORS vectors of columns, starting at `first_column`. If `row_length` is not a multiple of
    the lane count, a row's last vector is moved back to overlap the previous one, since masked accesses may be slow.

    Accumulating would add that overlap twice. So the `out_rows` of `accumulate_outer_tile` are padded to full tiles,
    and hold the last vector after the others, without overlap. `common.reduce_partial_rows` undoes that layout.

    `accumulate_outer_tile` also prefetches `prefetch_count` rows of the next block, so that memory is read while the
    arithmetic runs. The first is `input_rows[input_row_count + prefetch_start]`. `store_outer_tile` ignores both
    prefetch parameters.
    """

    @intrinsic
    def compute_outer_tile(
        _: Any,
        out_rows: Any,
        out_row_count: Any,
        factors: Any,
        factor_stride: Any,
        input_rows: Any,
        input_row_count: Any,
        first_column: Any,
        row_length: Any,
        prefetch_start: Any,
        prefetch_count: Any,
    ) -> Any:
        vector_ir = SimdVector(factors.dtype).llvm_type
        vectors_per_cache_line = max(1, 64 * 8 // (vector_ir.count * factors.dtype.bitwidth))

        def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
            out_rows, out_row_count, factors, factor_stride, input_rows, input_row_count = operands[:6]
            first_column, row_length, prefetch_start, prefetch_count = operands[6:]
            lane_count = I64(vector_ir.count)
            is_row_shorter_than_vector = builder.icmp_signed("<", row_length, lane_count)
            last_vector_start = builder.select(is_row_shorter_than_vector, I64(0), builder.sub(row_length, lane_count))
            i_stride, s_stride = (factor_stride, I64(1)) if accumulate else (I64(1), factor_stride)

            def emit_tile(first_column: Any, vector_count: int, row_count: int) -> None:
                needs_bounds_check = vector_count == 1  # only then can a row be shorter than one vector
                padded_columns = [builder.add(first_column, I64(j * vector_ir.count)) for j in range(vector_count)]
                columns = [
                    builder.select(builder.icmp_signed("<", column, last_vector_start), column, last_vector_start)
                    for column in padded_columns
                ]
                accumulators = _emit_accumulators(builder, vector_ir, row_count, vector_count)
                with cgutils.for_range(builder, input_row_count) as loop:
                    row = _emit_row_pointer(builder, input_rows, loop.index)
                    if needs_bounds_check:
                        values = [emit_bounded_load(builder, row, column, row_length, vector_ir) for column in columns]
                    else:
                        values = [_emit_load(builder, row, column, vector_ir) for column in columns]
                    if accumulate:
                        should_prefetch = builder.icmp_unsigned(
                            "<", builder.sub(loop.index, prefetch_start), prefetch_count
                        )
                        with builder.if_then(should_prefetch):
                            next_block_row = _emit_row_pointer(
                                builder, input_rows, builder.add(loop.index, input_row_count)
                            )
                            for column in columns[::vectors_per_cache_line]:
                                emit_prefetch(builder, next_block_row, column)
                    step_factors = builder.gep(factors, [builder.mul(loop.index, s_stride)])
                    for i, slots in enumerate(accumulators):
                        factor = builder.load(builder.gep(step_factors, [builder.mul(I64(i), i_stride)]))
                        factor = emit_splat(builder, factor, vector_ir.count)
                        for value, slot in zip(values, slots):
                            builder.store(emit_multiply_add(builder, value, factor, builder.load(slot)), slot)
                for i, slots in enumerate(accumulators):
                    row = _emit_row_pointer(builder, out_rows, I64(i))
                    for column, slot in zip(padded_columns if accumulate else columns, slots):
                        value = builder.load(slot)
                        if accumulate:
                            value = builder.fadd(value, _emit_load(builder, row, column, vector_ir))
                        if needs_bounds_check and not accumulate:
                            emit_bounded_store(builder, row, column, row_length, value)
                        else:
                            builder.store(value, emit_vector_pointer(builder, row, column, vector_ir), align=1)

            # If at most half a tile of columns remains, compute one vector at a time.
            remaining_length = builder.sub(row_length, first_column)
            uses_full_tile = builder.icmp_signed(">", remaining_length, I64(TILE_VECTORS // 2 * vector_ir.count))
            with builder.if_else(uses_full_tile, likely=True) as (if_full, if_tail):
                with if_full:
                    _emit_size_switch(builder, out_row_count, partial(emit_tile, first_column, TILE_VECTORS))
                with if_tail, cgutils.for_range_slice(builder, first_column, row_length, lane_count) as (column, _):
                    _emit_size_switch(builder, out_row_count, partial(emit_tile, column, 1))

        int64 = types.int64
        return types.none(out_rows, int64, factors, int64, input_rows, int64, int64, int64, int64, int64), codegen

    return compute_outer_tile


accumulate_outer_tile = _make_outer_tile(accumulate=True)
store_outer_tile = _make_outer_tile(accumulate=False)


def _emit_store_accumulators(builder: Any, row: Any, slots: list[Any], row_length: Any, accumulate: Any) -> None:
    """Store the vectors in `slots` to `row`. If `accumulate` is true, add them to the existing values of `row`.

    Only the last vector may extend past `row_length`.
    """
    vector_ir = slots[0].type.pointee
    columns = [I64(j * vector_ir.count) for j in range(len(slots))]
    with builder.if_then(accumulate):
        old_values = [_emit_load(builder, row, column, vector_ir) for column in columns[:-1]]
        old_values.append(emit_bounded_load(builder, row, columns[-1], row_length, vector_ir))
        for value, slot in zip(old_values, slots):
            builder.store(builder.fadd(value, builder.load(slot)), slot)
    for column, slot in zip(columns[:-1], slots):
        builder.store(builder.load(slot), emit_vector_pointer(builder, row, column, vector_ir), align=1)
    emit_bounded_store(builder, row, columns[-1], row_length, builder.load(slots[-1]))


@intrinsic
def run_micro_kernel(
    _: Any,
    out: Any,
    out_row_stride: Any,
    m: Any,
    n: Any,
    a: Any,
    a_row_stride: Any,
    is_a_packed: Any,
    b_panel: Any,
    k: Any,
    add: Any,
    prefetch_a: Any,
) -> Any:
    """Compute one tile of the GEMM: out[i, :] = Σ a[i, p] · b_panel[p, :] over p < `k`.

    Args:
        m, n: the numbers of remaining rows and columns of `out`. At most one tile of them is computed.
        is_a_packed: whether a[i, p] is at p·TILE_ROWS + i, and all TILE_ROWS rows exist. Otherwise a[i, p] is at
            i·a_row_stride + p.
        b_panel: `k` consecutive rows of TILE_VECTORS vectors.
        add: whether the tile is added to the existing values of `out`, instead of overwriting them.
        prefetch_a: the first of two rows, in the next panel of `a`, that are prefetched during the loop over p.
    """
    vector_ir = SimdVector(out.dtype).llvm_type

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        out, out_row_stride, m, n, a, a_row_stride, is_a_packed, b_panel, k, add, prefetch_a = operands
        # A tile row with index i ≥ `m` is out of bounds. It uses the addresses of row 0, and its result is not stored.
        row_mask = [builder.icmp_signed("<", I64(i), m) for i in range(TILE_ROWS)]
        row_indices = [builder.select(row_mask[i], I64(i), I64(0)) for i in range(TILE_ROWS)]
        out_rows = [builder.gep(out, [builder.mul(out_row_stride, index)]) for index in row_indices]

        def emit_tile(a_rows: list[Any], a_column_stride: Any, vector_count: int) -> None:
            columns = [I64(j * vector_ir.count) for j in range(vector_count)]
            accumulators = _emit_accumulators(builder, vector_ir, TILE_ROWS, vector_count)

            def emit_step(p: Any) -> None:
                b_row = builder.gep(b_panel, [builder.mul(p, I64(TILE_VECTORS * vector_ir.count))])
                values = [_emit_load(builder, b_row, column, vector_ir) for column in columns]
                offset = builder.mul(p, a_column_stride)
                for row, slots in zip(a_rows, accumulators):
                    factor = emit_splat(builder, builder.load(builder.gep(row, [offset])), vector_ir.count)
                    for value, slot in zip(values, slots):
                        builder.store(emit_multiply_add(builder, value, factor, builder.load(slot)), slot)

            for row in out_rows:
                for column in columns:
                    emit_prefetch(builder, row, column)
            iteration_count = builder.udiv(k, I64(UNROLL_FACTOR))
            with cgutils.for_range(builder, iteration_count) as loop:
                first_p = builder.mul(loop.index, I64(UNROLL_FACTOR))
                offset = builder.mul(first_p, a_column_stride)
                emit_prefetch(builder, prefetch_a, offset)
                emit_prefetch(builder, builder.gep(prefetch_a, [a_row_stride]), offset)
                for step in range(UNROLL_FACTOR):
                    emit_step(builder.add(first_p, I64(step)))
            with cgutils.for_range(builder, k, start=builder.mul(iteration_count, I64(UNROLL_FACTOR))) as loop:
                emit_step(loop.index)

            for row, slots, is_in_bounds in zip(out_rows, accumulators, row_mask):
                with builder.if_then(is_in_bounds, likely=True):
                    _emit_store_accumulators(builder, row, slots, n, add)

        is_full_tile = builder.icmp_signed(">=", n, I64(TILE_VECTORS * vector_ir.count))
        vector_count = builder.udiv(builder.add(n, I64(vector_ir.count - 1)), I64(vector_ir.count))
        vector_count = builder.select(is_full_tile, I64(TILE_VECTORS), vector_count)
        # Each branch has a constant column stride, which needs no register.
        with builder.if_else(is_a_packed) as (if_packed, if_row_major):
            with if_packed:
                a_rows = [builder.gep(a, [I64(i)]) for i in range(TILE_ROWS)]
                _emit_size_switch(
                    builder, vector_count, partial(emit_tile, a_rows, I64(TILE_ROWS)), max_size=TILE_VECTORS
                )
            with if_row_major:
                a_rows = [builder.gep(a, [builder.mul(a_row_stride, index)]) for index in row_indices]
                _emit_size_switch(builder, vector_count, partial(emit_tile, a_rows, I64(1)), max_size=TILE_VECTORS)

    int64, boolean = types.int64, types.boolean
    return types.none(out, int64, int64, int64, out, int64, boolean, out, int64, boolean, out), codegen


@intrinsic
def transpose_square(
    _: Any, out: Any, out_stride: Any, source: Any, source_stride: Any, row_count: Any, column_count: Any
) -> Any:
    """Compute out[j, i] = source[i, j] for i and j below the lane count.

    `source` is read as zero outside its `row_count` rows and `column_count` columns.
    """
    vector_ir = SimdVector(out.dtype).llvm_type
    half_count = vector_ir.count // 2
    index_ir = ir.VectorType(I32, vector_ir.count)
    interleave_low = index_ir([lane // 2 + lane % 2 * vector_ir.count for lane in range(vector_ir.count)])
    interleave_high = index_ir([half_count + lane // 2 + lane % 2 * vector_ir.count for lane in range(vector_ir.count)])

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        out, out_stride, source, source_stride, row_count, column_count = operands
        row_pointers = [builder.gep(source, [builder.mul(source_stride, I64(i))]) for i in range(vector_ir.count)]
        slots = [cgutils.alloca_once(builder, vector_ir) for _ in row_pointers]
        has_all_rows = builder.icmp_signed(">=", row_count, I64(vector_ir.count))
        has_all_columns = builder.icmp_signed(">=", column_count, I64(vector_ir.count))
        with builder.if_else(builder.and_(has_all_rows, has_all_columns), likely=True) as (if_full, if_partial):
            with if_full:
                for pointer, slot in zip(row_pointers, slots):
                    builder.store(_emit_load(builder, pointer, I64(0), vector_ir), slot)
            with if_partial:
                for i, (pointer, slot) in enumerate(zip(row_pointers, slots)):
                    limit = builder.select(builder.icmp_signed("<", I64(i), row_count), column_count, I64(0))
                    builder.store(emit_masked_load(builder, pointer, I64(0), limit, vector_ir), slot)
        rows = [builder.load(slot) for slot in slots]
        # Interleaving the first half of the rows with the second, log₂(lane count) times, transposes them.
        for _stage in range(half_count.bit_length()):
            pairs = zip(rows[:half_count], rows[half_count:])
            rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in (interleave_low, interleave_high)]
        for j, row in enumerate(rows):
            builder.store(row, emit_vector_pointer(builder, out, builder.mul(out_stride, I64(j)), vector_ir), align=1)

    return types.none(out, types.int64, out, types.int64, types.int64, types.int64), codegen


@intrinsic
def copy_tile_column(_: Any, out: Any, source: Any) -> Any:
    """Copy `TILE_ROWS` consecutive elements from `source` to `out`."""
    column_ir = ir.VectorType(SimdVector(out.dtype).llvm_type.element, TILE_ROWS)

    def codegen(_: Any, builder: Any, __: Any, operands: Any) -> None:
        out, source = operands
        column = _emit_load(builder, source, I64(0), column_ir)
        builder.store(column, emit_vector_pointer(builder, out, I64(0), column_ir), align=1)

    return types.none(out, out), codegen
