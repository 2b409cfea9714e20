"""The hot operators, each written three times under one signature.

`reference` is plain PyTorch, and its docstrings are the specification. `cpu` is Numba and `gpu` is Triton.
The rest of anchorkit calls them through `operators`, and `dispatch` picks among the three. `guard` holds
each kernel to its reference at first use, on its entry in `cases`.
"""
