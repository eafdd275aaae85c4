"""Load a model, and run it so that a prompt which several completions share is computed once.

Start at `policy.py`. `loading.py` builds its `PolicyModel`, `prefix_tree.py` lays a batch out in one row,
`attention.py` and `kernels/` attend over that row, and `head.py` turns hidden states into log-probs.
"""
