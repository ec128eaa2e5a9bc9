"""The tests that each model's layer gets in both servers. The layers are those of the benchmark."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from serving import DEVICE, assert_same_slots, turned_off
from stream_order import capture

from scripts.benchmark.servers.batch import Batch

LONGEST = 4096
# Each request's length in tokens, and its new ones. Some rows have fewer keys than k, and some none.
STEPS = {
    "decode": [(4096, 1), (2051, 1), (3, 1), (700, 1)],
    "drafts": [(4096, 3), (2600, 3), (9, 3)],
    "prefill": [(4001, 9)],
    "prefills": [(3000, 7), (10, 10), (4096, 5)],
}
REPLAYED = [2304, 4095, 1030, 17]


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    """Triton's interpreter multiplies bf16 as the integers that hold it. A build of torch for CUDA wants a driver."""
    if DEVICE.type == "cuda":
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    multiply = InterpreterBuilder.create_dot

    def multiply_widened(self, *operands):
        widened = [self.cast_impl(each, tl.float32) if each.dtype == tl.bfloat16 else each for each in operands[:2]]
        return multiply(self, *widened, *operands[2:])

    monkeypatch.setattr(InterpreterBuilder, "create_dot", multiply_widened)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def batch_of(step, k=128, **changes):
    is_decode = not step.startswith("prefill")
    return Batch(STEPS[step], LONGEST, str(DEVICE), is_decode, k, blocks=32, is_exact=True)._replace(**changes)


def build(builder, batch):
    torch.manual_seed(0)
    return builder(batch)


def stock(plugin, layer):
    with turned_off(plugin):
        return layer.run().clone()


def check(plugin, calls, builder, batch, compare=assert_same_slots):
    """Compare a layer with the plugin and without it. `calls` then has those of one step."""
    layer = build(builder, batch)
    theirs = stock(plugin, layer)
    layer.run()
    calls.clear()
    compare(layer.run(), theirs)
    assert theirs.max() > 0


def check_graph(plugin, builder, batch, compare=assert_same_slots, control=None):
    """Capture a decode step, and replay it for requests of other lengths. A `control` builds the stock layer."""
    layer, outputs = build(builder, batch), []
    layer.run()
    graph = capture(lambda: outputs.append(layer.run()))
    replayed_batch = batch._replace(requests=list(zip(REPLAYED, batch.counts, strict=False)))
    other = build(builder, replayed_batch)
    other.run()
    for captured, replayed in zip(tensors_in(layer.records), tensors_in(other.records), strict=True):
        captured.copy_(replayed)
    graph.replay()
    compare(outputs[0], stock(plugin, build(control, replayed_batch) if control else other))


def tensors_in(records):
    if isinstance(records, torch.Tensor):
        return [records]
    if dataclasses.is_dataclass(records):
        records = [getattr(records, field.name) for field in dataclasses.fields(records)]
    elif isinstance(records, SimpleNamespace):
        records = vars(records)
    elif hasattr(records, "__struct_fields__"):
        records = [getattr(records, name) for name in records.__struct_fields__]
    parts = records.values() if isinstance(records, dict) else records if isinstance(records, list) else []
    return [tensor for part in parts for tensor in tensors_in(part)]


def but_for(slots):
    """Return a comparison that allows each row so many other slots, for scores that tie or round at the cutoff."""

    def compare(ours, theirs):
        assert torch.equal((ours >= 0).sum(1), (theirs >= 0).sum(1)) and (ours >= 0).int().diff().le(0).all()
        assert max(int((~torch.isin(row, other)).sum()) for row, other in zip(theirs, ours, strict=True)) <= slots

    return compare
