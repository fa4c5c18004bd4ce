"""From a PyTorch function to a graph, and to the graph of its backward."""
