"""The innermost loops of the short path, which read a DTensor's private fields for speed."""
