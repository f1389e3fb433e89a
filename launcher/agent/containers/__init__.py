"""A machine's container: its engine, its image, and running scripts in it."""
