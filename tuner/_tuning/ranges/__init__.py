"""Tunes a range of M: finds a pool of kernels, races it across M, and divides the range into intervals."""
