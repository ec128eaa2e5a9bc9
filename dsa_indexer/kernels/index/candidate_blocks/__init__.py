"""The kernels with which `index` writes or reads candidate blocks, around the scorer and `top_k`.

To write them:

    score_runs        maxima.py     keeps the highest of every 8 scores, and in a narrow call the scores too
    join_runs         maxima.py     makes the blocks' maxima of those, and pins the last block
    top_k             chooses among the other blocks
    top_k             chooses the keys. Without their scores it chooses the k best blocks, which must hold the k best
                      keys, and the call goes on to choose among those.

To choose among them:

    list_blocks       listing.py    sorts each row's blocks, and drops the repeats and those outside its window
    score             gathers those blocks' keys, and stores their scores side by side
    top_k             chooses among those
    place_winners     placing.py    turns the chosen slots into columns, and writes them as `top_k` does

Each file is a binary of its own. `index` has validated the call, so their host functions check only what they read.
"""
