"""Reads the layers of a model that Transformers builds. Importing these modules needs Transformers and PyTorch."""
