"""Check that ranks make the same calls and hold the same plain tensors, and tell them when they do not."""
