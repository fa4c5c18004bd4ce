"""Data in and out: arrays on disk, and `torch.distributed.checkpoint`."""
