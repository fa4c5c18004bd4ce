"""Sorting and grouping on one rank."""
