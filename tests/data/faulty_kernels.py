"""A kernel with cuDNN's signature for `replay --kernel`. Its k picks the fault, so one worker can meet them all."""

import enum
import signal
import time

import torch

from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import top_k_reference

POISON_SCORE = 1234.0
WILD_ADDRESS = 4096


class K(enum.IntEnum):
    SOUND = 8
    DROPS_THE_BEST = enum.auto()  # in rows that hold POISON_SCORE
    SKIPS_A_SLOT = enum.auto()
    OVERRUNS_SCRATCH = enum.auto()
    WRITES_ITS_INPUT = enum.auto()
    FAILS_LATER = enum.auto()
    RETURNS_FLOATS = enum.auto()
    RAISES = enum.auto()
    STORES_WILDLY = enum.auto()
    READS_PAST_THE_END = enum.auto()
    HANGS = enum.auto()
    STARVES_THE_CHECKER = enum.auto()
    IS_KILLED = enum.auto()


_later_calls = []


def top_k(input_values, seq_lens, top_k, next_n=1, return_val=True, *, starts=None):
    print("a chatty kernel")
    device, storage = input_values.device, input_values.untyped_storage()
    answer = top_k_reference(TopKCall(input_values, seq_lens, top_k, starts, next_n))
    indices = torch.empty(answer.indices.shape, dtype=torch.int32, device=device)
    written = top_k - (top_k == K.SKIPS_A_SLOT)
    indices[:, :written] = answer.indices[:, :written]
    match top_k:
        case K.DROPS_THE_BEST:
            worst = input_values.argmin(1, keepdim=True).int()
            indices = worst.where(answer.values == POISON_SCORE, indices)
        case K.OVERRUNS_SCRATCH:
            scratch = torch.empty(10, dtype=torch.int32, device=device)
            scratch.as_strided((1,), (1,), scratch.storage_offset() + 12).fill_(7)
        case K.WRITES_ITS_INPUT:
            input_values[0, 0] += 1
        case K.FAILS_LATER:
            _later_calls.append(top_k)
            if len(_later_calls) == 3:
                indices[1, 0] = indices[1, 1]
        case K.RETURNS_FLOATS:
            indices = indices.float()
        case K.RAISES:
            raise RuntimeError("out of candidates\nand a page of advice")
        case K.STORES_WILDLY:
            word_at(WILD_ADDRESS, device).fill_(7)
        case K.READS_PAST_THE_END:
            word_at(storage.data_ptr() + storage.nbytes(), device).add(1)
        case K.HANGS:
            time.sleep(600)
        case K.STARVES_THE_CHECKER:
            torch.stack = lambda _: torch.empty(2**60, dtype=torch.uint8)
        case K.IS_KILLED:
            signal.raise_signal(signal.SIGKILL)
    return {"indices": indices, "values": answer.values if return_val else None}


def word_at(address, device):
    """Using it at a bad address is an illegal memory access on a GPU, and a segmentation fault on the CPU."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, 4)
    return torch.zeros(0, dtype=torch.int32, device=device).set_(storage, 0, (1,))
