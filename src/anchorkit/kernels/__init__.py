"""The operators that take most of the time, each written three times with one signature.

`reference` is plain PyTorch, and its docstrings are the specification. `cpu` uses Numba and `gpu` uses
Triton. An operator's file has the same name in all three. The rest of anchorkit calls them through
`operators`, and `dispatch` picks the backend. At a kernel's first use, `guard` compares it with the reference
on a case from `cases`, to which `imitation` gives the call's form.

Three words recur. A *shape* is one of the anchors in a cell of one level, repeated over that level's grid. A
*window* is a rectangle of cells of one shape. *Maps* are a head's outputs, as one strided view for each
level.
"""
