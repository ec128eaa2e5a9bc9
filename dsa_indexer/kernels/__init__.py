"""The kernels, in CuTe DSL. No torch in here. Imports run from top_k/ and indexer/ to select/, then to primitives/.

The classes are frozen dataclasses that exist while a kernel is traced: their DSL fields become registers, and
their plain Python fields become constants. Integers are Int32 unless they say otherwise. CONTRIBUTING.md has the
glossary and the DSL's traps.
"""
