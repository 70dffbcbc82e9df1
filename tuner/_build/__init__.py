"""From a search space to kernels worth timing: prune, render, compile, and prune again."""
