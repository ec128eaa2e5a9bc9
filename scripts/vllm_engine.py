"""Starts a whole vLLM engine on one GPU, and compares it with the plugin off and on. It needs vLLM installed.

    python scripts/vllm_engine.py glm                       # a few layers of real sizes, with random weights
    python scripts/vllm_engine.py v32 --drafts 2 --cases selections answers
    python scripts/vllm_engine.py /path/to/checkpoint

The cases, with contexts in units of 1024 tokens:

    selections                 Repeats every selection without the plugin, on the same inputs, and judges each row
                               that differs by its fp64 scores. A fault makes the exit status 1.
    answers                    First tokens and log-probabilities, beside controls that show what stock varies by.
    first-token:CONTEXT        The time to the first token.
    mixed:TOKENS:CONTEXT       The time of a step of 16 decodes and a short prefill, which runs the indexer eagerly.
    decode:REQUESTS:CONTEXT    The time of a decode step, in a CUDA graph. It takes no drafts.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor
from vllm_judge import SELECTOR, Judge, Tally, in_order, switched
from vllm_models import MODELS, VOCABULARY, with_trained_scale

from dsa_indexer.integrations.patching import Function, Patch, apply_patches
from dsa_indexer.integrations.servers import plugin
from dsa_indexer.integrations.servers.vllm import PLUGIN

DEFAULT_CASES = "selections answers first-token:8 first-token:32 first-token:128 mixed:64:4 mixed:256:8 decode:1:128"


class Engine:
    """A vLLM engine in this process, so that the plugin can be switched between its steps."""

    def __init__(self, model: str, drafts: int, config: dict[str, Any], options: dict[str, Any]) -> None:
        os.environ.update(DSA_INDEXER_PLUGIN="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
        import vllm

        plugin._TESTED_ARCHS = ()  # type: ignore[assignment]  # so that the start-up trial runs too
        settings: dict[str, Any] = {
            "skip_tokenizer_init": True,
            "max_model_len": 160 * 1024,
            "max_num_batched_tokens": 8192,  # as `vllm serve` has on an H100
            "max_num_seqs": 128,
        }
        if model in ("v4", "v41"):
            settings["kv_cache_dtype"] = "fp8"
        if model == "v41":  # its vision tower would want a tokenizer
            settings["language_model_only"] = True
        if model in ("glm-flash", "qwen"):  # their linear attention, without FlashInfer and FlashKDA
            settings["additional_config"] = {"kda_prefill_backend": "triton", "gdn_prefill_backend": "triton"}
        if drafts:
            settings["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
        if model in MODELS:
            self._folder = tempfile.TemporaryDirectory()
            Path(self._folder.name, "config.json").write_text(json.dumps(MODELS[model] | config))
            loader = "vllm.model_executor.model_loader.dummy_loader"
            with apply_patches([Patch(f"{loader}:initialize_single_dummy_weight", None, with_trained_scale)]):
                self.llm = vllm.LLM(self._folder.name, load_format="dummy", **settings | options)
        else:
            self.llm = vllm.LLM(model, hf_overrides=config, **settings | options)
        if not PLUGIN.is_on:
            sys.exit("The plugin is off. Either the log above says why, or dsa-indexer is not installed.")
        self.sampling = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
        self._random = numpy.random.default_rng(0)
        self._request_ids = itertools.count()
        self._salt = 0

    def forget(self) -> None:
        """Keep later requests from finding earlier ones in the prefix cache."""
        self._salt += 1

    def _request(self, prompt: list[int]) -> dict[str, Any]:
        return {"prompt_token_ids": prompt, "cache_salt": f"salt{self._salt}"}

    def draw(self, length: int) -> list[int]:
        return self._random.integers(2, VOCABULARY, length).tolist()

    def generate(self, prompts: list[list[int]], tokens: int = 1, logprobs: int | None = None) -> list[Any]:
        requests = [self._request(prompt) for prompt in prompts]
        outputs = self.llm.generate(requests, self.sampling(max_tokens=tokens, logprobs=logprobs), use_tqdm=False)
        return [output.outputs[0] for output in outputs]

    def cache(self, prefixes: list[list[int]]) -> None:
        """Put these into the prefix cache. Each gets one more token, since a prompt's last may not be kept."""
        self.generate([[*prefix, 2] for prefix in prefixes])

    def submit(self, prompt: list[int], tokens: int) -> str:
        request_id = f"timed-{next(self._request_ids)}"
        return self.llm.llm_engine.add_request(request_id, self._request(prompt), self.sampling(max_tokens=tokens))

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self.llm.llm_engine.step()

    @contextlib.contextmanager
    def decoding(self, prefixes: list[list[int]]) -> Iterator[None]:
        """Keep a request on each of these cached prefixes decoding."""
        request_ids = [self.submit(prefix + self.draw(8), tokens=2000) for prefix in prefixes]
        self.step(8)
        try:
            yield
        finally:
            self.llm.llm_engine.abort_request(request_ids, internal=True)
            self.step(4)

    @functools.cached_property
    def graphs(self) -> tuple[Any, dict[bool, Any]]:
        """The manager of the decode graphs, and its graphs with the plugin on and, captured anew, with it off."""
        from vllm.config import CUDAGraphMode

        (worker,) = self.llm.collective_rpc(lambda worker: worker)
        manager = worker.model_runner.cudagraph_manager
        graphs = {True: manager.graphs, False: {}}
        only_full = {CUDAGraphMode.FULL: manager._capture_descs[CUDAGraphMode.FULL]}
        with switched(False), mock.patch.multiple(manager, graphs=graphs[False], _capture_descs=only_full):
            worker.model_runner.capture_model()
        return manager, graphs


def without_graphs() -> contextlib.AbstractContextManager[Any]:
    """Make every step eager. A graph would replay the kernels that it was captured with, whatever has been switched."""
    return mock.patch("vllm.v1.worker.gpu.cudagraph_utils._is_compatible", lambda *args: False)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare_selections(engine: Engine) -> bool:
    """Judge prefills, steps that mix them with decodes, and pure decode steps. Return whether there was no fault."""
    prompts = [engine.draw(length) for length in (9, 8193, 32769, 16385, 131073)]
    judge = Judge()
    with without_graphs(), apply_patches(judge.patches):
        engine.generate(prompts, tokens=8)
        engine.generate([prompt + engine.draw(8) for prompt in prompts[1:]], tokens=48)
    print_row("Layer", "Phase", *(field.name.replace("_", " ").capitalize() for field in dataclasses.fields(Tally)))
    for (layer, phase), tally in sorted(judge.tallies.items()):
        *counts, our_miss, stock_miss = dataclasses.astuple(tally)
        print_row(layer, phase, *counts, f"{our_miss:.1e}", f"{stock_miss:.1e}")
    return bool(judge.tallies) and not any(tally.faults for tally in judge.tallies.values())


def sorting_slots(original: Function) -> Function:
    def select(selector: Any, scores: Tensor, *args: Any) -> None:
        original(selector, scores, *args)
        args[2].copy_(in_order(args[2]))

    return select


def compare_answers(engine: Engine) -> None:
    """Print how far each way's answers lie from stock's, and from those of stock with its slots sorted.

    Attention sums in the order of the slots, so the order alone moves the logits, and can change a close call.
    """
    prefix = engine.draw(131072)
    prompts = [prefix + engine.draw(8) for _ in range(32)]
    sorting = [Patch(f"{SELECTOR}.{name}", None, sorting_slots) for name in ("forward", "forward_prefill")]

    def answer(is_on: bool, patches: list[Patch], is_eager: bool = True) -> list[Any]:
        engine.forget()
        with switched(is_on), apply_patches(patches), without_graphs() if is_eager else contextlib.nullcontext():
            engine.cache([prefix])
            return engine.generate(prompts, tokens=4, logprobs=20)

    ways = {
        "stock": answer(False, []),
        "stock again": answer(False, []),
        "stock, sorted": answer(False, sorting),
        "stock, sorted, again": answer(False, sorting),
        "plugin": answer(True, []),
        "plugin again": answer(True, []),
        "plugin, in graphs": answer(True, [], is_eager=False),
    }
    print_row("Way", "Against", "Same first tokens", "Same 4 tokens", "Log-probabilities: first token", "Later tokens")
    pairs = [(way, "stock") for way in ("stock again", "stock, sorted", "plugin", "plugin, in graphs")]
    pairs += [("stock, sorted, again", "stock, sorted"), ("plugin", "stock, sorted")]
    pairs += [("plugin again", "plugin"), ("plugin, in graphs", "plugin")]
    for way, control in pairs:
        print_row(way, control, *describe_distance(ways[way], ways[control]))
    tops = [sorted(each.logprob for each in answer.logprobs[0].values()) for answer in ways["stock"]]
    leads = sorted(top[-1] - top[-2] for top in tops)
    print("Stock's closest first tokens lead the runner-up by", ", ".join(f"{lead:.3f}" for lead in leads[:5]))


def describe_distance(answers: list[Any], controls: list[Any]) -> list[str]:
    """Count equal tokens, and give the mean and largest change of the top log-probabilities while the texts agree."""
    first: list[float] = []
    later: list[float] = []
    same_first = 0
    same_all = 0
    for answer, control in zip(answers, controls, strict=True):
        same_first += answer.token_ids[0] == control.token_ids[0]
        same_all += list(answer.token_ids) == list(control.token_ids)
        for position, (ours, theirs) in enumerate(zip(answer.logprobs, control.logprobs, strict=True)):
            changes = [abs(ours[token].logprob - theirs[token].logprob) for token in ours.keys() & theirs.keys()]
            (later if position else first).extend(changes)
            if answer.token_ids[position] != control.token_ids[position]:
                break
    spreads = [f"{statistics.mean(each):.4f} mean, {max(each):.4f} most" if each else "-" for each in (first, later)]
    return [f"{same_first} of {len(answers)}", f"{same_all} of {len(answers)}", *spreads]


def time_by_turns(name: str, turns: int, measure: Callable[[], float]) -> None:
    """Print the median of `measure` in ms with the plugin off and on, and that of their ratio within a turn."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(turns + 1):  # the first warms up
        for is_on in (False, True) if turn % 2 else (True, False):
            with switched(is_on):
                times[is_on].append(measure())
    stock, plugin = (statistics.median(times[is_on][1:]) for is_on in (False, True))
    ratios = [on / off for on, off in zip(times[True][1:], times[False][1:], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    ratio = f"{median:.3f}x the time, and {low:.3f} to {high:.3f} in half of the turns"
    print_row(name, f"stock {stock:.3f} ms", f"plugin {plugin:.3f} ms", ratio)


def milliseconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def time_first_token(engine: Engine, context: int) -> None:
    def measure() -> float:
        return milliseconds_of(functools.partial(engine.generate, [engine.draw(context * 1024)]))

    time_by_turns(f"First token at {context}K", max(3, 96 // context), measure)


def time_mixed_step(engine: Engine, tokens: int, context: int) -> None:
    prefix = engine.draw(context * 1024)

    def measure() -> float:
        engine.submit(prefix + engine.draw(tokens), tokens=1)
        milliseconds = milliseconds_of(engine.step)
        engine.step(2)  # until that request has left
        return milliseconds

    engine.cache([prefix])
    with engine.decoding([prefix] * 16):
        time_by_turns(f"16 decodes and {tokens} new tokens on {context}K", 120, measure)


def time_decode_step(engine: Engine, requests: int, context: int) -> None:
    """Time the whole step, which the host bounds in a model of few layers, and then its graph alone."""
    manager, graphs = engine.graphs
    prefixes = [engine.draw(context * 1024) for _ in range(requests)]
    replay = manager.run_fullgraph
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)

    def timed_replay(*args: Any) -> Any:
        start.record()
        output = replay(*args)
        end.record()
        return output

    def measure_step() -> float:
        with mock.patch.object(manager, "graphs", graphs[PLUGIN.is_on]):
            return milliseconds_of(functools.partial(engine.step, 10)) / 10

    def measure_graph() -> float:
        with mock.patch.object(manager, "run_fullgraph", timed_replay):
            measure_step()
        return start.elapsed_time(end)

    engine.cache(prefixes)
    with engine.decoding(prefixes):
        time_by_turns(f"Decode step of {requests} x {context}K", 10, measure_step)
        time_by_turns("Its graph, on the GPU", 10, measure_graph)


CASES: dict[str, Function] = {
    "selections": compare_selections,
    "answers": compare_answers,
    "first-token": time_first_token,
    "mixed": time_mixed_step,
    "decode": time_decode_step,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"{', '.join(MODELS)}, or a checkpoint that fits one GPU")
    parser.add_argument("--drafts", type=int, default=0, metavar="N", help="speculative tokens, from the MTP layer")
    parser.add_argument("--cases", nargs="+", default=DEFAULT_CASES.split(), metavar="CASE")
    parser.add_argument("--config", type=json.loads, default={}, metavar="JSON", help="changes to the model's config")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="arguments of vllm.LLM")
    args = parser.parse_args()
    cases = []
    for case in args.cases:
        name, *sizes = case.split(":")
        count = {"first-token": 1, "mixed": 2, "decode": 2}.get(name, 0)
        if name not in CASES or len(sizes) != count or not all(size.isdigit() and int(size) for size in sizes):
            parser.error(f"{case} is not a case: see --help")
        if name == "decode" and args.drafts:
            print(f"Skipping {case}, which takes no drafts")
        else:
            cases.append((CASES[name], [int(size) for size in sizes]))
    engine = Engine(args.model, args.drafts, args.config, args.options)
    print(f"{args.model} on {torch.cuda.get_device_name()}", flush=True)
    results = [run(engine, *sizes) for run, sizes in cases]
    return 1 if False in results else 0


if __name__ == "__main__":
    sys.exit(main())
