"""The bundle format: a folder with a manifest, kernels and a C header."""
