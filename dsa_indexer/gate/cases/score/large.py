"""Cases that take gigabytes or many keys, so that only some families run them."""

from collections.abc import Iterator

import torch

from dsa_indexer.gate.cases.score.draw import SPARE_PAGES, ScoreDraw, alike, in_each_layout, packed, paged, split_pages
from dsa_indexer.gate.suite import Trial, moved
from dsa_indexer.ops.calls import ScoreCall

FAR_ROW_STRIDE = 2**28 + 1  # floats, so that the third row lies past 2^31 bytes
FAR_PAGE_STRIDE = 2**20  # bytes


def far_keys(draw: ScoreDraw) -> Iterator[Trial]:
    """Put pages 1 MiB apart, on both sides of 2 and 4 GiB, and packed keys 16 MiB apart, all in one buffer."""
    call = draw.call([[257, 256], [257, 100]], 257)
    memory = torch.empty(4096 + 80, FAR_PAGE_STRIDE, dtype=torch.uint8, device=draw.device)
    numbers = torch.tensor([0, 2047, 2048, 2049, *range(4095, len(memory))])

    def spread(page_size: int, offset: int) -> ScoreCall:
        near = paged(draw, call, page_size, padding=0)
        assert near.key_scales is not None and near.key_table is not None
        keys, scales = split_pages(draw, memory[:, offset:], page_size)
        for page, number in enumerate(numbers[: len(near.keys)].tolist()):
            keys[number].view(torch.uint8).copy_(near.keys[page].view(torch.uint8))
            scales[number].copy_(near.key_scales[page])
        return near._replace(keys=keys, key_scales=scales, key_table=numbers[near.key_table].int())

    key_bytes = call.keys.view(torch.uint8)
    keys = memory[::16][: len(key_bytes), -key_bytes.shape[1] :].copy_(key_bytes).view(draw.dtype)
    caches = [spread(size, place * FAR_PAGE_STRIDE // 4) for place, size in enumerate((64, 32, 8))]
    yield alike([call._replace(keys=keys), *caches])


def far_rows(draw: ScoreDraw) -> Iterator[Trial]:
    """Put the output's last row past 2^31 bytes."""
    trial = in_each_layout(draw, draw.call([[200, 129, 199]], 200, starts=[0, 1, 70]))
    yield trial._replace(forms=[form._replace(out_stride=FAR_ROW_STRIDE) for form in trial.forms])


def small_shares(draw: ScoreDraw) -> Iterator[Trial]:
    """Make a prefill so long that the last SMs' shares are cut up. Then shorten its windows, so that most idle."""
    cols = 300 if draw.small else 2**16
    rows = (2 if draw.small else 48) * draw.row_tile
    for end in cols, 2 * rows:
        lengths = torch.arange(end - rows + 1, end + 1).clamp(0, cols)
        yield in_each_layout(draw, draw.call(lengths[None], cols), page_sizes=(64,))


def aligned_shares(draw: ScoreDraw) -> Iterator[Trial]:
    """Share one long row tile among three SMs, so that a block begins in the middle of its share and wraps around."""
    cols = 300 if draw.small else 120_001
    call = draw.call([[cols, cols - 70]], cols, starts=[cols // 20, cols // 21])
    yield in_each_layout(draw, call)._replace(few_sms=2 if draw.small else 3)


def stale_schedule(draw: ScoreDraw) -> Iterator[Trial]:
    """Repeat the same shapes with other lengths and a new table, as the replays of a graph do."""
    cols = 700 if draw.small else 70_000
    call = draw.call([0, 0], cols, next_n=2)
    for lengths in (256, 256), (257, 257), (0, 0), (cols, 3):
        live = call._replace(seq_lens=torch.tensor(lengths, dtype=torch.int32))
        caches = [paged(draw, live, size, pages=cols // size + 512 + SPARE_PAGES) for size in (64, 16, 8)]
        yield alike([packed(live), *map(_with_int32_table, caches)])


def creeping_memory(draw: ScoreDraw) -> Iterator[Trial]:
    """Grow a prefill in 64 steps, to a million keys. The keys repeat, so that its pages can."""
    period = 256
    rows = 4
    step = period if draw.small else 2**14
    repeats = 64 * step // period
    call = draw.call([[period] * rows], period)
    assert call.key_scales is not None
    keys = call.keys.view(torch.uint8).repeat(repeats, 1).view(draw.dtype)
    whole = moved(call._replace(keys=keys, key_scales=call.key_scales.repeat(repeats)), draw.device)
    caches = [moved(_repeated(paged(draw, call, size), repeats), draw.device) for size in (64, 16, 8)]
    for cols in range(step, 64 * step + 1, step):
        lengths = draw.indices([range(cols - rows + 1, cols + 1)])
        yield alike([_first(each, cols)._replace(seq_lens=lengths) for each in (whole, *caches)])


def _with_int32_table(call: ScoreCall) -> ScoreCall:
    assert call.key_table is not None
    return call._replace(key_table=call.key_table.int())


def _repeated(call: ScoreCall, repeats: int) -> ScoreCall:
    assert call.key_table is not None
    return call._replace(key_table=call.key_table.repeat(1, repeats))


def _first(call: ScoreCall, cols: int) -> ScoreCall:
    assert call.key_scales is not None
    if call.key_table is None:
        return call._replace(keys=call.keys[:cols], key_scales=call.key_scales[:cols])
    return call._replace(key_table=call.key_table[:, : cols // call.keys.shape[1]])
