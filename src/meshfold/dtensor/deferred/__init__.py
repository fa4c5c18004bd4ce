"""Tensors whose values are not put in place until some call needs them there."""
