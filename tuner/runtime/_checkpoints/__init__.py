"""`Table.from_pretrained`: from a checkpoint's files to a Transformers model on our kernels."""
