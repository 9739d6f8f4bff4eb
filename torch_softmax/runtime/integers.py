"""Integer arithmetic on sizes."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def get_balanced_chunk_size(item_count: int, *, max_chunk_size: int) -> int:
    """Return the size that splits `item_count` items evenly into the fewest chunks of at most `max_chunk_size`."""
    chunk_count = max(1, ceil_div(item_count, max_chunk_size))
    return max(1, ceil_div(item_count, chunk_count))
