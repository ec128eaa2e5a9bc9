"""The GPU architectures that the kernels are built for, and what each one offers. No DSL and no torch in here."""

from typing import NamedTuple

LINE_SCORES = 32  # fp32 scores in a line of L2
DRIVER_SHARED_BYTES = 1024  # of shared memory, reserved beside every block


class Limits(NamedTuple):
    shared_per_sm: int
    max_cluster: int  # 1 without clusters. A given GPU, or a part of one, may fit fewer: see ops/device.py.
    has_sm90_instructions: bool = True  # dependent launch, bf16 arithmetic beyond fma, and packed integer minima


# By the compiler's names. The "a" targets, which begin with SM90, admit instructions that later GPUs may lack.
ARCHS = {
    "sm_80": Limits(164 * 1024, 1, has_sm90_instructions=False),
    "sm_86": Limits(100 * 1024, 1, has_sm90_instructions=False),
    "sm_89": Limits(100 * 1024, 1, has_sm90_instructions=False),
    "sm_90a": Limits(228 * 1024, 16),
    "sm_100a": Limits(228 * 1024, 16),
    "sm_103a": Limits(228 * 1024, 16),
    "sm_107a": Limits(228 * 1024, 16),  # it has 328 KiB, and is planned as SM100 is
    # These have clusters, but neither vLLM nor SGLang uses them there, and ours have never run there.
    "sm_110a": Limits(228 * 1024, 1),
    "sm_120a": Limits(100 * 1024, 1),
    "sm_121a": Limits(100 * 1024, 1),
}


def arch_name(arch: str) -> str:
    """Return the name that `ARCHS` has for an arch, which may be given with or without a final "a"."""
    plain = str(arch).removesuffix("a")
    for name in plain, f"{plain}a":
        if name in ARCHS:
            return name
    raise ValueError(f"arch must be one of {', '.join(ARCHS)}, got {arch!r}")


def check_can_imitate(arch: str, like: str) -> None:
    """Refuse to build for `arch` the code that `like` gets, if a GPU of `arch` could not run it."""
    if any(wanted > offered for wanted, offered in zip(ARCHS[like], ARCHS[arch], strict=True)):
        raise ValueError(f"{arch} cannot run the code of {like}, which needs more shared memory or newer instructions")
