"""Ops that rank elements."""
