"""The operators in Numba. `kernels.reference` says what each computes.

A kernel whose first arguments are `start` and `stop` does that range of a `KernelJob`'s units. A name `by_x`
is the loss's derivative with respect to x.
"""
