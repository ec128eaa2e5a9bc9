"""The kernels, in CuTe DSL. No torch in here.

Imports run from index/ to top_k/ and score/, then to select/ and output/, and last to primitives/.

The classes are frozen dataclasses that exist while a kernel is traced: their DSL fields become registers, and their
plain Python fields become constants. Integers are Int32 unless they say otherwise. docs/internals.md has the overview,
and CONTRIBUTING.md the glossary and the DSL's traps.
"""
