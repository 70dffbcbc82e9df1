"""The CUDA driver, cuBLASLt and NVML. While tuning, only a worker uses more than `device`, which opens no context."""
