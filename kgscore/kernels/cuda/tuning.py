"""The numbers by which the CUDA path divides its work. They follow from the cards' sizes, and none has been fitted on a
GPU. `python -m bench.sweep_sizes cuda` times the chunk and tile sizes."""

# Rows of buffers, and the number of entities in a product, are multiples of this for wide loads and tensor cores.
ALIGNMENT = 8

# With fewer rows than this, a matrix product is limited by reading the table and not by arithmetic.
LEAST_PANEL_ROWS = 192

# Cross-entropy's second walk starts on the scores that its first left behind. Beyond this many chunks that saves
# little, and the first walk takes the wider chunks that it has room for.
MOST_CHUNKS_TO_REUSE = 4

# A loss kernel gives each query a block, or several where there would be fewer than about one for each SM. It never
# takes more than one block for each so many segments, which is one for each of its warps.
ENOUGH_LOSS_BLOCKS, MOST_LOSS_SLOTS, SEGMENTS_PER_SLOT = 128, 32, 8

# A single block adds up the queries' losses. Beyond this many, torch's `sum` is worth its two further launches.
MOST_ROWS_IN_ONE_SUM = 16384

# A distance's gradient is split until it has about this many blocks: two waves on the largest cards.
ENOUGH_PULL_BLOCKS = 800

# Top-k shortlists all of its first chunk. Later ones grow by a factor, and each adds about as many times k keys.
# A few queries are limited by launches and not by their keys, so they take larger steps.
FIRST_CHUNK, CHUNK_GROWTH = 2048, 16
FEW_FIRST_CHUNK, FEW_CHUNK_GROWTH = 16384, 64

# A tensor-core block takes a whole SM, so a pass is split until it has one for each of an H100's. Each part of a split
# product's sum has at least so many terms, to repay the writing of its result.
ENOUGH_TENSOR_BLOCKS, LEAST_SPLIT_DEPTH = 132, 256
# Tensor cores truncate, which takes up to about 1e-8 of a sum for each of its terms. This many keep that below the
# rounding of float16. It bounds the fused kernels' chunks of entities, and their number of queries.
MOST_TENSOR_TERMS = 32768


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_piece(total: int, most: int, unit: int = 1) -> int:
    """The piece size, at most `most` (or one unit) and a multiple of `unit`, that cuts `total` most evenly."""
    units = max(ceil_div(total, unit), 1)
    if units * unit <= most:
        return units * unit
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit
