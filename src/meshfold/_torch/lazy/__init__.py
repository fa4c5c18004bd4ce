"""What tensors whose values do not exist yet need of PyTorch."""
