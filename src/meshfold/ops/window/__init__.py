"""Ops whose outputs each read a window of the input."""
