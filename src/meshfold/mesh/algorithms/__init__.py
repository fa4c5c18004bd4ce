"""Ways to compute across ranks that are more than one fold."""
