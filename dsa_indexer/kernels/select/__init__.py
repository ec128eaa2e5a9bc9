"""The exact selector: which k items of a pool rank highest? Start reading at selector.py.

It knows no matrix and no kernel. The caller brings a group of threads with a barrier of its own, the storage, a pool
and a place for the winners, so several groups of one block can select at once. tests/data/selector_kernel.py shows how.
"""
