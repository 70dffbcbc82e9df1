"""Frozen values and the tables that describe them, with the few helpers that every layer needs."""
