"""A data loader for PyTorch, PaddlePaddle and JAX that tunes itself."""
