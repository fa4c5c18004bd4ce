"""Recurrences: PyTorch's own layers, and the linear ones, which are folds."""
