"""Make transformers' Trainer treat a group of ranks as one process."""
