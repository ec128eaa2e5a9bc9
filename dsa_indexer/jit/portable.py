"""Keeps a binary's launch stub from depending on the CPU that built it."""

import platform
from typing import Any

from cutlass._mlir import ir

_BASELINES = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}


def use_baseline_cpu(compiled: Any) -> None:
    """Mark the result of `cute.compile` for any CPU of this kind, or `export_to_c` would tune it for this one.

    Only DSL 4.9 has an option for it, but on 4.8 too LLVM lets a function's own attributes overrule the target's.
    """
    cpu, feature = _BASELINES[platform.machine()]
    module = compiled.ir_module
    with module.context:
        for op in module.body.operations:
            if op.operation.name == "llvm.func":
                op.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                op.attributes["target_features"] = ir.Attribute.parse(f'#llvm.target_features<["{feature}"]>')
