"""Where elements lie on a mesh, what an op's dims are to it, and how data moves to suit both."""
