"""The CuTe DSL kernel. Start reading at kernel.py; docs/kernel.md has the overview. No torch in here.

The classes are frozen dataclasses that exist while the kernel is traced: their DSL fields become registers, and
their plain Python fields become constants. Integers are Int32 unless they say otherwise.
"""
