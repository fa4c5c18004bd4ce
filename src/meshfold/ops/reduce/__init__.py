"""Reductions, softmax and scans."""
