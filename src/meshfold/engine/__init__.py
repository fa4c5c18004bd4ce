"""Declaring an op, and running it on one rank's local tensors."""
