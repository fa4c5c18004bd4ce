"""The public fused ops."""
