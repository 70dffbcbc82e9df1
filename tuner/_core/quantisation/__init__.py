"""Reads how a checkpoint is quantised. Loading it and listing its products both start from this one reading."""
