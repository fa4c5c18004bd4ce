"""Plain tensors beside DTensors: they count as replicated, must be equal on all ranks, and get plain gradients."""
