"""Views of sharded dims: the copies that stand in for them, and what their gradients need to know."""
