"""The numbers by which the CUDA path divides its work. They follow from the cards' sizes, and none has been fitted on a
GPU. `python -m bench.sweep_sizes cuda` times the chunk and tile sizes."""

# Wide loads and tensor cores need a buffer's row length, and a product's number of entities, to be multiples of 8.
ALIGNMENT = 8

# Cross-entropy may cut its queries into batches that each meet the whole table at once. A product with fewer queries
# than this is limited by reading the table and not by arithmetic, so scoring twice would be faster.
LEAST_BATCH = 192

# Cross-entropy's second pass starts on the last chunk, whose scores the first pass left in the buffer. With more chunks
# than this the saving is small, and the first pass uses the wider chunks that fit when no gradient is stored.
MOST_CHUNKS_TO_REUSE = 4

# A loss kernel gives each query one thread block. A small batch would leave SMs idle, so a query's scores are then
# divided among several blocks, called its slots.
ENOUGH_LOSS_BLOCKS = 128  # about one for each SM
MOST_LOSS_SLOTS = 32
SEGMENTS_PER_SLOT = 8  # a slot gets at least one segment of scores for each of its eight warps

# One block adds up the queries' losses. For a larger batch than this, torch's `sum` is worth its two further launches.
MOST_ROWS_IN_ONE_SUM = 16384

# A distance's gradient is split into partial sums until it has this number of blocks: two waves on the largest cards.
ENOUGH_BACKWARD_BLOCKS = 800

# Top-k has no threshold yet in its first chunk of entities, so it stores every score there, and that chunk is small.
# Each later chunk is CHUNK_GROWTH times the entities seen so far, and so stores about CHUNK_GROWTH * k scores a query.
FIRST_CHUNK, CHUNK_GROWTH = 2048, 16
# A call with up to four queries is limited by launches and not by stored scores, so it takes larger chunks.
FEW_FIRST_CHUNK, FEW_CHUNK_GROWTH = 16384, 64

# A tensor-core block occupies a whole SM, so a pass is split until it has a block for each of an H100's 132.
ENOUGH_TENSOR_BLOCKS = 132
# A split-K product gives each part at least this number of terms, or writing its partial result would take longer.
LEAST_SPLIT_DEPTH = 256
# Tensor cores truncate their sums, which loses up to about 1e-8 of the sum for each term. Up to this number of terms,
# that stays below float16's rounding. It bounds the fused kernels' chunks of entities, and their number of queries.
MOST_TENSOR_TERMS = 32768


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_piece(total: int, most: int, unit: int = 1) -> int:
    """The piece size, at most `most` (or one unit) and a multiple of `unit`, that cuts `total` most evenly."""
    units = max(ceil_div(total, unit), 1)
    if units * unit <= most:
        return units * unit
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit
