"""Get PyTorch, TensorFlow and JAX really working on a GPU."""
