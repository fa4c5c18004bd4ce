"""Lookups in a table of embeddings."""
