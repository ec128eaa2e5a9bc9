"""`index` without a score matrix: the scorer hands its scores to a sieve, and the selector chooses among what passed.

Five kernels run one after the other, on the lists of lists.py:

    sample.py      scores one key in 32
    threshold.py   finds in that sample a threshold for each row, which a few more than k scores will pass
    sieve.py       scores every key, and lists what passes
    rescore.py     scores a row again if too few or too many passed, which takes an input built against the sample
    finish.py      selects from each list and writes the outputs

What passes a threshold is the row's best. So a list that got from k to `capacity` scores has every winner.
"""
