"""`score` among other work: streams, threads, graphs and dependent launch. The gate has the hard inputs.

Every test uses one model, so that they share their binaries.
"""

import functools

import pytest
import torch
from green_contexts import green_context, stream_of
from stream_order import capture, held_streams, hold_the_stream, repeat_on_threads

from dsa_indexer import score, top_k
from dsa_indexer.ops.calls import ScoreCall, ScoreResult, TopKCall
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.score.reference import expected_scores, find_score_fault
from dsa_indexer.ops.top_k.reference import find_top_k_fault

HEADS, DIM, COLS, PAGE_SIZE, K = 64, 128, 8192, 64, 512
UNWRITTEN = -0.3125  # scores here are whole numbers


def integers(*shape, low=-3, high=4, dtype=torch.float32):
    return torch.randint(low, high, shape, device="cuda").float().to(dtype)


def random_call(layout):
    """Small integers, on which every sum is exact."""
    rows, pages, fp8 = 24, COLS // PAGE_SIZE, torch.float8_e4m3fn
    queries, weights = integers(rows, HEADS, DIM, dtype=fp8), integers(rows, HEADS)
    keys, scales = integers(COLS, DIM, dtype=fp8), integers(COLS, low=1, high=3)
    lengths = integers(rows, low=COLS // 2, high=COLS + 1, dtype=torch.int32)
    if layout == "packed":
        return ScoreCall(queries, keys, weights, lengths, scales)
    table = integers(rows, pages, low=0, high=pages, dtype=torch.int32)
    return ScoreCall(queries, keys.view(pages, PAGE_SIZE, DIM), weights, lengths, scales.view(pages, PAGE_SIZE), table)


@pytest.fixture(params=["packed", "paged"])
def layout(request):
    return request.param


class Job:
    """A call with its own buffer, already warm, and unwritten until it runs."""

    def __init__(self, call, out=None):
        self.call, self.out = call, score(**call._asdict()) if out is None else out
        self.out.fill_(UNWRITTEN)

    def run(self):
        score(**self.call._asdict(), out=self.out)

    def check(self):
        torch.cuda.synchronize()
        check(self.call, self.out, outside=UNWRITTEN)


def check(call, scores, **options):
    assert find_score_fault(call, ScoreResult(scores), expected_scores(call, "exact"), **options) is None


def overwrite(tensor, fresh):
    """With a kernel. A plain copy would be a memcpy, which nothing overlaps."""
    torch.bitwise_or(fresh.view(torch.uint8), 0, out=tensor.view(torch.uint8))


def overwrite_all(call, fresh):
    for tensor, values in zip(call[:6], fresh[:6], strict=True):
        if tensor is not None:
            overwrite(tensor, values)


def test_both_kernels_run_on_the_current_stream(layout):
    call, fresh = Job(random_call(layout)).call, random_call(layout)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_the_stream()
        overwrite_all(call, fresh)
        scores = score(**call._asdict())
    torch.cuda.synchronize()
    check(fresh, scores)


def test_a_call_does_not_wait_for_the_gpu_and_with_out_allocates_nothing(layout):
    job, held = Job(random_call(layout)), torch.cuda.Event()
    job.run()
    torch.cuda._sleep(1_000_000_000)
    held.record()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    job.run()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert not held.query()
    job.check()


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_at_once(own_streams):
    jobs = [Job(random_call(layout)) for layout in ("packed", "paged") * 2]
    repeat_on_threads([job.run for job in jobs], own_streams)
    for job in jobs:
        job.check()


def test_graphs_and_a_stream_at_once(layout):
    jobs = [Job(random_call(layout)) for _ in range(3)]
    steps = [capture(*[job.run] * 10).replay for job in jobs[:2]] + [jobs[2].run]
    for step, stream in zip(steps, held_streams(len(steps)), strict=True):
        with torch.cuda.stream(stream):
            step()
    for job in jobs:
        job.check()


def test_a_graph_may_allocate_its_scores_and_masks_them_by_live_lengths(layout):
    call, graph = Job(random_call(layout)).call, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scores = score(**call._asdict())
    for _ in range(2):
        overwrite_all(call, random_call(layout))
        graph.replay()
        check(call, scores)


def test_each_input_may_be_written_by_the_kernel_just_before(layout, back_to_back):
    job, fresh = Job(random_call(layout)), random_call(layout)
    for tensor, values in zip(job.call[:6], fresh[:6], strict=True):
        if tensor is not None:
            job.out.fill_(UNWRITTEN)
            back_to_back(functools.partial(overwrite, tensor, values), job.run)
            job.check()


@pytest.mark.parametrize("idle_calls", [0, 1])
def test_top_k_right_behind_sees_every_score(layout, back_to_back, idle_calls):
    """A call with nothing to do must still wait for its predecessor, or `top_k` would overtake both."""
    job = Job(random_call(layout))
    idle = Job(job.call._replace(seq_lens=torch.zeros_like(job.call.seq_lens)))
    selection = TopKCall(job.out, job.call.seq_lens, K)
    indices = top_k(*selection[:3]).indices
    back_to_back(job.run, *[idle.run] * idle_calls, functools.partial(top_k, *selection[:3], out=indices))
    job.check()
    assert find_top_k_fault(selection, TopKResult(indices)) is None


def test_it_reads_the_counts_of_top_k_and_overwrites_its_scores(layout, back_to_back):
    """Unlike torch's kernels, `top_k` may release its successor before it ends, so it is the harder producer."""
    job = Job(random_call(layout))
    selection = TopKCall(torch.randn_like(job.out), job.call.seq_lens.clone(), K)
    indices = top_k(*selection[:3], out_counts=job.call.seq_lens).indices
    job.call.seq_lens.zero_()
    job.out.copy_(selection.scores)
    select = functools.partial(top_k, job.out, selection.seq_lens, K, out=indices, out_counts=job.call.seq_lens)
    back_to_back(select, job.run)
    assert find_top_k_fault(selection, TopKResult(indices)) is None
    assert torch.equal(job.out[:, K:], selection.scores[:, K:])
    job.out[:, K:] = UNWRITTEN
    job.check()


def test_the_later_of_two_calls_into_one_buffer_wins(layout, back_to_back):
    first = Job(random_call(layout))
    second = Job(random_call(layout)._replace(seq_lens=first.call.seq_lens), first.out)
    back_to_back(first.run, second.run)
    second.check()


def test_on_a_part_of_the_gpu(layout):
    """The grid has a block for every SM of the whole GPU, and they run one after the other."""
    job = Job(random_call(layout))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream_of(green_context(8))):
        job.run()
        torch.cuda.current_stream().synchronize()
    job.check()


def test_columns_past_2_gib_of_one_row():
    """Every entry of the table names the same page, so the row's end is known from its beginning."""
    pages, tail = 2**29 // PAGE_SIZE + 4, 8 * PAGE_SIZE
    call = random_call("paged")
    near = call._replace(queries=call.queries[:1], weights=call.weights[:1], seq_lens=None)
    near = near._replace(key_table=call.key_table[:1, :1].expand(1, tail // PAGE_SIZE))
    out = torch.zeros(1, pages * PAGE_SIZE, device="cuda")
    starts = torch.tensor([out.shape[1] - tail], device="cuda")
    score(**near._replace(key_table=near.key_table[:, :1].expand(1, pages), starts=starts)._asdict(), out=out)
    check(near, out[:, -tail:])
    assert [float(extreme) for extreme in out[0, :-tail].aminmax()] == [0, 0]
