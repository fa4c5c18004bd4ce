"""Declared ops under torch.compile. `tracing` puts them into a graph, and `running` is what that graph then calls."""
