"""A checkpoint's quantised layers as PyTorch modules. Transformers' models and the vLLM plugin both hold these."""
