"""The reader of machine code, on listings small enough to check by eye."""

import pytest

from scripts.machine_code import find_faults, parse

POLICY = "UMOV UR8, URZ; UMOV UR9, 0x12f00000"
LOAD = "LDG.E R1, desc[UR8][R2.64]"


def faults(program):
    """Statements are parted by semicolons, and laid out as nvdisasm does."""
    lines = [
        text if text.endswith(":") else f"        /*{16 * place:04x}*/       {text} ;"
        for place, text in enumerate(f"{program}; EXIT".split("; "))
    ]
    return [fault.rpartition(": ")[2] for fault in find_faults(parse("\n".join(lines)))]


@pytest.mark.parametrize(
    "program",
    [
        f"{POLICY}; {LOAD}",
        f"ULDC.64 UR8, c[0x0][0x208]; @!P0 {LOAD}",
        f"R2UR P0, UR8, R4; R2UR UR9, R5; {LOAD}",
        f"BRA `(.L_1); .L_0:; {LOAD}; EXIT; .L_1:; {POLICY}; BRA `(.L_0)",
        f"CALL.REL.NOINC `($set); {LOAD}; EXIT; $set:; {POLICY}; RET.REL.NODEC R4 `(kernel)",
        f"{POLICY}; LDGSTS.E.128 [RZ+0x10], desc[UR8][R2.64]",
    ],
)
def test_sound_code_passes(program):
    assert faults(program) == []


def test_the_copy_that_cuda_12_9_left_without_a_policy():
    assert faults(f"{POLICY}; @P4 LDGSTS.E.BYPASS.LTC128B.128 [R9+UR0+0xa580], desc[UR1][R38.64]") == [
        "UR0 is never written before it",
        "UR1 is never written before it",
        "its descriptor starts in the odd register UR1",
    ]


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (f"UMOV UR8, URZ; {LOAD}", "UR9 is never written before it"),
        (f"UMOV UR8, URZ; {LOAD}; UMOV UR9, URZ", "UR9 is never written before it"),
        (f"UMOV UR8, URZ; @P0 BRA `(.L_0); UMOV UR9, URZ; EXIT; .L_0:; {LOAD}", "UR9 is never written before it"),
        (f"UMOV UR8, URZ; UISETP.NE.AND UP0, UPT, UR9, URZ, UPT; {LOAD}", "UR9 is never written before it"),
        (f"{POLICY}; EXIT; .text.second_kernel:; UMOV UR8, URZ; {LOAD}", "UR9 is never written before it"),
        ("STS [R1+UR4+0x10], R2", "UR4 is never written before it"),
        (f"{POLICY}; LDG.E R1, desc[UR9][R2.64]", "its descriptor starts in the odd register UR9"),
        (f"{POLICY}; @P0 LDG.E R1, desc[UR8][RZ]", "its global address is a constant"),
    ],
)
def test_each_kind_of_fault_is_found(program, fault):
    assert faults(program) == [fault]


def test_a_listing_that_is_not_understood_does_not_pass():
    with pytest.raises(ValueError, match="no kernel"):
        parse("0000 EXIT")
