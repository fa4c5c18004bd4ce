"""The ways to run an op that has reached DTensor's dispatcher, and the table that chooses among them."""
