"""How attention reads a mask, and finds the tiles that it leaves."""
