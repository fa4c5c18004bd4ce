"""Decoding: keys and values stay sharded by position, while the few new tokens and all else are plain tensors."""
