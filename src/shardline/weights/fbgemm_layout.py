"""Decides how FBGEMM stores an int8 matrix, so that its padding stays small. The engine and the plan use it.

FBGEMM pads each row to a multiple of 512 columns. It never reads the padding, but the padding shares memory
pages with the values. A row of 576 columns would thus take 1,036 bytes, which is 45% of its float32 size.

Such a matrix is cut in two. The whole blocks of 512 columns need no padding. The remaining columns, the
*tail*, are *folded*: the tails of several rows lie side by side in one stored row, and share its padding.

    [out_features, 576]  ->  [out_features, 512]  and  [out_features / 4, 4 * 64]

The tail's product then takes 4 times the arithmetic, so we use as few folds as the memory limit allows.
"""

from typing import NamedTuple

BLOCK_COLUMNS = 512
SCALE_BYTES = 4
ROW_OVERHEAD_BYTES = 3 * SCALE_BYTES  # FBGEMM keeps a scale, a zero point and a sum for each row.
MAX_BYTES_PER_WEIGHT = 0.3 * 4  # 30% of float32
# On AVX2, FBGEMM multiplies a small batch 2 to 3 times as fast as oneDNN, but it takes 7 times as long to
# store a matrix in each weight update. It is faster overall if responses can be at least this long.
MIN_RESPONSE_TOKENS = 128


class FbgemmLayout(NamedTuple):
    folds: int  # The number of tails in one stored row. With 1, the matrix is not cut.
    row_bytes: float  # The memory for each output feature.


def stored_row_bytes(num_columns: int) -> int:
    """Returns the memory that FBGEMM allocates for a row of this length."""
    return num_columns + -num_columns % BLOCK_COLUMNS + ROW_OVERHEAD_BYTES


def fbgemm_layout(in_features: int, max_response_tokens: int) -> FbgemmLayout | None:
    """Returns the layout with the fewest folds that takes less than `MAX_BYTES_PER_WEIGHT`.

    Returns None if there is no such layout, or if the responses are too short for FBGEMM to be faster.
    """
    if max_response_tokens < MIN_RESPONSE_TOKENS:
        return None
    layouts = [FbgemmLayout(1, stored_row_bytes(in_features))]
    tail_columns = in_features % BLOCK_COLUMNS
    if tail_columns and in_features > BLOCK_COLUMNS:
        for folds in range(2, BLOCK_COLUMNS // tail_columns + 1):
            # The tails in a stored row have different scales, so each keeps its own outside FBGEMM.
            tail_bytes = stored_row_bytes(folds * tail_columns) / folds + SCALE_BYTES
            layouts.append(FbgemmLayout(folds, stored_row_bytes(in_features - tail_columns) + tail_bytes))
    return next((layout for layout in layouts if layout.row_bytes < MAX_BYTES_PER_WEIGHT * in_features), None)
