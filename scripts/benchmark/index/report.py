"""What the tables say about the suites of `index`."""

from ..results import Measurement, Results
from ..summary import Comparison, growths, leads, over_ours, over_plain


def index_legend(results: Results) -> str:
    return (
        "Microseconds per call of `index`. A case is requests x rows of each x keys, then heads. The floor is the "
        f"arithmetic at cuBLAS's rate ({results.rates}), or one read of the keys at {results.bandwidth}, whichever is "
        "longer. `ordered` has `deterministic=True`, and our other kernels False. `two_calls` is `score` and then "
        "`top_k`, `each_request` is a call of `index` for each, and `fused` is the fused kernels without pruning. "
        "`writes_blocks` also fills `candidate_out` with 2,048 blocks of 8, and `reads_blocks` chooses among those. "
        "`today` is DeepGEMM's scoring, or cuDNN's for training, and then the fastest peer's top-k. `flashinfer` is "
        "its deterministic indexer for Qwen."
    )


def summarize_index(results: Results, rows: list[Measurement]) -> list[Comparison]:
    comparisons = [
        *leads(rows),
        Comparison("Two calls / ours", over_ours(rows, "two_calls"), higher_is_better=True),
        Comparison("A call for each request / ours", over_ours(rows, "each_request"), higher_is_better=True),
        Comparison("Unequal requests / equal ones", over_plain(rows, by_row=False)),
        Comparison("Beside a held SM / alone", over_plain(rows, held=False)),
        Comparison("MXFP4 keys / FP8 ones", over_plain(rows, mxfp4=False)),
        Comparison("Writing blocks / ours", over_ours(rows, "writes_blocks")),
        Comparison("Reading blocks / ours", over_ours(rows, "reads_blocks")),
        Comparison("Fused / ours", over_ours(rows, "fused")),
        Comparison("Ordered / ours", over_ours(rows, "ordered")),
        Comparison("Other scores / bell-shaped ones", over_plain(rows, keys="bell")),
    ]
    if rows[0].suite == "index-scaling":
        comparisons += growths(rows, "requests", "tokens", "cols")
    if rows[0].suite == "index-eager":
        comparisons += growths(rows, "requests")
    return comparisons
