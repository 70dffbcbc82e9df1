"""Shares a workload among GPUs through Dask distributed, which nothing else imports."""
