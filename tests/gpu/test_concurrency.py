"""Calls that overlap, follow each other closely or replay from a graph give the answers that they give alone."""

import functools

import pytest
import torch
from stream_order import capture, held_streams, hold_the_stream, repeat_on_threads

from dsa_indexer import top_k
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k.launch import MAX_K, SPILL_BYTES, launch_top_k
from dsa_indexer.ops.top_k.reference import find_top_k_fault

K = 512
SHAPES = {"many short rows": (900, 2000), "many long rows": (300, 40_000), "few long rows": (4, 300_000)}


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


class Job:
    """A call with its own buffers, already warm, and poisoned until it runs."""

    def __init__(self, scores, seq_lens, k=K, result=None):
        self.call = TopKCall(scores, seq_lens, k)
        self.result = result or top_k(scores, seq_lens, k, return_values=True, return_counts=True)
        self.run()
        self.poison()

    def run(self):
        indices, values, counts = self.result
        top_k(**self.call._asdict(), out=indices, out_values=values, out_counts=counts)

    def poison(self):
        for buffer in self.result:
            buffer.fill_(-7)

    def check(self):
        torch.cuda.synchronize()
        assert find_top_k_fault(self.call, self.result) is None


class SpillingJob(Job):
    """For so large a k, more candidates pass than shared memory holds. Without a workspace, the scratch is torch's."""

    def __init__(self, rows, workspace=None):
        self.workspace = workspace
        super().__init__(torch.randn(rows, 2**18, device="cuda").bfloat16(), None, MAX_K)

    def run(self):
        launch_top_k(self.call, self.result, workspace=self.workspace)


def new_workspace():
    return torch.zeros(SPILL_BYTES, dtype=torch.uint8, device="cuda")


@pytest.fixture(params=[8, 80], ids=["clusters", "blocks"])
def spilling_rows(request):
    """So few that two calls have room to run side by side."""
    assert SpillingJob(request.param, new_workspace()).workspace.any(), "these rows do not reach the scratch"
    return request.param


def random_inputs(rows, cols):
    """Every other row crowds into one coarse bin, which takes the selector through its refinement."""
    scores = torch.randn(rows, cols, device="cuda")
    scores[::2] = 1 + torch.randint_like(scores[::2], 4000) * 2**-23
    scores[::2, :K:2] = 1e4
    return scores, torch.randint(cols // 2, cols + 1, (rows,), dtype=torch.int32, device="cuda")


def test_long_short_long_rows_leave_nothing_behind(shape):
    job = Job(*random_inputs(*shape))
    choices = torch.tensor([shape[1], 3, shape[1] - 1, 0, K + 1], device="cuda")
    for _ in range(3):
        job.call.seq_lens.copy_(choices[torch.randint(5, shape[:1], device="cuda")])
        job.poison()
        job.run()
        job.check()


def test_the_call_runs_on_the_current_stream(shape):
    job, (scores, _) = Job(*random_inputs(*shape)), random_inputs(*shape)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_the_stream()
        job.call.scores.copy_(scores)
        job.run()
    job.check()


def test_streams_at_once(shape):
    jobs = [Job(*random_inputs(*shape)) for _ in range(3)]
    streams = held_streams(len(jobs))
    for _ in range(10):
        for job, stream in zip(jobs, streams, strict=True):
            with torch.cuda.stream(stream):
                job.run()
    for job in jobs:
        job.check()


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_at_once(shape, own_streams):
    jobs = [Job(*random_inputs(*shape)) for _ in range(4)]
    repeat_on_threads([job.run for job in jobs], own_streams)
    for job in jobs:
        job.check()


def test_two_graphs_at_once(shape):
    jobs = [Job(*random_inputs(*shape)) for _ in range(2)]
    graphs = [capture(*[job.run] * 10) for job in jobs]
    for graph, stream in zip(graphs, held_streams(2), strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    for job in jobs:
        job.check()


def test_streams_at_once_share_no_scratch(spilling_rows):
    jobs = [SpillingJob(spilling_rows) for _ in range(3)]
    for _ in range(5):
        for job, stream in zip(jobs, held_streams(len(jobs)), strict=True):
            with torch.cuda.stream(stream):
                job.run()
        for job in jobs:
            job.check()


@pytest.mark.parametrize("share_a_pool", [False, True], ids=["own pools", "one pool and own workspaces"])
def test_graphs_at_once_share_no_scratch(spilling_rows, share_a_pool):
    pool = torch.cuda.graph_pool_handle() if share_a_pool else None
    jobs = [SpillingJob(spilling_rows, new_workspace() if share_a_pool else None) for _ in range(2)]
    graphs = [capture(*[job.run] * 3, pool=pool) for job in jobs]
    for _ in range(15):
        for graph, stream in zip(graphs, held_streams(2), strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        for job in jobs:
            job.check()
            job.poison()


def test_a_call_with_a_workspace_allocates_nothing(spilling_rows):
    job = SpillingJob(spilling_rows, new_workspace())
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    job.run()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    job.check()


def test_beside_kernels_that_fill_the_gpu(shape):
    job = Job(*random_inputs(*shape))
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    product = matrix @ matrix
    busy, ours = held_streams(2)
    for _ in range(20):
        with torch.cuda.stream(busy):
            torch.mm(matrix, matrix, out=product)
        with torch.cuda.stream(ours):
            job.run()
    job.check()


def test_a_graph_captured_with_tiny_lengths_replays_with_long_ones(shape):
    job = Job(*random_inputs(*shape))
    job.call.seq_lens.fill_(1)
    graph = capture(job.run)
    for _ in range(2):
        for buffer, fresh in zip(job.call[:2], random_inputs(*shape), strict=True):
            buffer.copy_(fresh)
        job.poison()
        graph.replay()
        job.check()


def test_a_graph_may_allocate_its_outputs_and_outlive_other_calls(shape):
    call = TopKCall(*random_inputs(*shape), K, deterministic=True)
    select = functools.partial(top_k, **call._asdict(), return_values=True)
    select()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = select()
    Job(*random_inputs(shape[0] * 2, shape[1]))
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**size, dtype=torch.uint8, device="cuda") for size in range(16, 27)]
    call.scores.neg_()
    result.indices.fill_(-7)
    graph.replay()
    assert find_top_k_fault(call, result) is None
    assert not any(memory.any() for memory in bystanders)


def test_inputs_written_by_the_kernel_just_before(shape, back_to_back):
    job, (scores, lengths) = Job(*random_inputs(*shape)), random_inputs(*shape)
    write_scores = functools.partial(torch.neg, scores, out=job.call.scores)
    write_lengths = functools.partial(torch.sub, lengths, 1, out=job.call.seq_lens)
    for writes in (write_scores, write_lengths), (write_lengths, write_scores):
        job.call.scores.zero_()
        job.call.seq_lens.zero_()
        job.poison()
        back_to_back(*writes, job.run)
        job.check()


def test_a_call_reads_the_values_and_counts_of_the_call_before(shape, back_to_back):
    """Unlike torch's kernels, ours may release its successor before it ends, so it is the harder producer."""
    first = Job(*random_inputs(*shape))
    second = Job(first.result.values, first.result.counts, K - 9)
    back_to_back(first.run, second.run)
    first.check()
    second.check()


def test_the_later_of_two_calls_into_one_buffer_wins(shape, back_to_back):
    slow = Job(*random_inputs(*shape))
    quick = Job(slow.call.scores, torch.full_like(slow.call.seq_lens, 5), result=slow.result)
    back_to_back(slow.run, quick.run)
    quick.check()


def test_a_call_may_overwrite_the_lengths_of_the_call_before(shape, back_to_back):
    scores, lengths = random_inputs(*shape)
    slow, quick = Job(scores, lengths.clone()), Job(scores, torch.zeros_like(lengths))
    quick.result = quick.result._replace(counts=slow.call.seq_lens)
    back_to_back(slow.run, quick.run)
    assert not slow.call.seq_lens.any()
    assert find_top_k_fault(TopKCall(scores, lengths, K), slow.result) is None


@pytest.mark.parametrize("idle_calls", [0, 1])
def test_a_consumer_right_behind_sees_every_slot(shape, back_to_back, idle_calls):
    """A call with nothing to do must still wait for its predecessor, or the consumer would overtake both."""
    job = Job(*random_inputs(*shape))
    idle = Job(job.call.scores, torch.zeros_like(job.call.seq_lens))
    seen = torch.add(job.result.indices, 0)
    back_to_back(job.run, *[idle.run] * idle_calls, functools.partial(torch.add, job.result.indices, 0, out=seen))
    assert find_top_k_fault(job.call, TopKResult(seen)) is None
