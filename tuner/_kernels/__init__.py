"""Turns a search space into compiled kernels: the families, their spaces, pruning and the compiler."""
