"""Process groups and their collectives, eager and in graphs."""
