"""Integer tensors as the plain ints that a binary takes, which cost less host time than tensors do.

kernels/primitives/tables.py and windows.py put them together again. Strides count items.
"""

from torch import Tensor

NO_TABLE = (0, 0, 0)
NO_LENGTHS = (*NO_TABLE, 0, 1, 0)


def pack_table(table: Tensor) -> tuple[int, int, int]:
    """The address, row stride and item bytes of a vector, or of a matrix whose rows are contiguous."""
    return table.data_ptr(), table.stride()[0], table.itemsize


def pack_lengths(seq_lens: Tensor, next_n: int) -> tuple[int, int, int, int, int, int]:
    """As `pack_table`, then the column stride, the rows of scores that one of its rows describes, and `staggered`."""
    strides = seq_lens.stride()
    if len(strides) == 1 or (next_n != 1 and seq_lens.shape[1] == 1):  # `windows.is_staggered`, without a call
        return seq_lens.data_ptr(), strides[0], seq_lens.itemsize, 0, next_n, 1
    return seq_lens.data_ptr(), strides[0], seq_lens.itemsize, strides[1], seq_lens.shape[1], 0
