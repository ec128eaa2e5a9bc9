"""Catches slowdowns against a saved run."""

from .results import OWN_KERNELS, Results

_NOISE_US = 0.3  # by which the shortest launches vary from run to run


def find_slowdowns(baseline: Results, current: Results, tolerance: float) -> list[str]:
    if baseline.gpu != current.gpu:
        raise ValueError(f"the baseline is from {baseline.gpu}, and these times are from {current.gpu}")
    saved = {(row.suite, row.case): row for row in baseline.rows}
    pairs = [
        (f"{name} on {row.case.name}", before, now)
        for row in current.rows
        if (old := saved.get((row.suite, row.case)))
        for name in OWN_KERNELS
        if (before := old.time(name)) and (now := row.time(name))
    ]
    if not pairs:
        raise ValueError("the baseline has no time in common with this run")
    return [
        f"{what} slowed from {before:.1f} to {now:.1f} us"
        for what, before, now in pairs
        if now > before * (1 + tolerance) + _NOISE_US
    ]
