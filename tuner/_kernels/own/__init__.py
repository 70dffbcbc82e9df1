"""A kernel of the user's own: a template and a TOML file, which docs/own-kernels.md describes."""
