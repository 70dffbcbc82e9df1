"""Verifying and timing. The GPU is touched only in a worker process, because a fault ruins a context."""
