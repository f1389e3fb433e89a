"""A run on a machine: its daemon, and the start and end of each attempt."""
