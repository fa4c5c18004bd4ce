"""From a graph to instructions."""
