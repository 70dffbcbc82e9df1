"""Reads lists of problems from files."""
