"""Attention, as a fold over the keys."""
