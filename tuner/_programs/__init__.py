"""Whole PyTorch programs: recording their products, tuning those, and running them on a table."""
