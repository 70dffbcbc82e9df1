"""Tunes a whole workload within one budget, and predicts what it gains."""
