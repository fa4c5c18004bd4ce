"""How the tracer sees each ATen op."""
