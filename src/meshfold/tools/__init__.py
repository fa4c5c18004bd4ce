"""Tools around the ops: launching ranks, measuring them, and checking them against one process."""
