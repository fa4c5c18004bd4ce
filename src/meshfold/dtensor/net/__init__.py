"""The net under all ops: whatever one process can compute, a DTensor computes."""
