"""What the passes read and write."""
