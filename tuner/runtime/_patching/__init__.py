"""Reaches the products of a PyTorch program that was not written for a table."""
