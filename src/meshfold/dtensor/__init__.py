"""DTensor as a caller of the engine: the hook's table, and what only DTensors need."""
