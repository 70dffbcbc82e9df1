"""The CUDA driver, cuBLASLt and NVML. Only `device` may be used outside a worker: it opens no context."""
