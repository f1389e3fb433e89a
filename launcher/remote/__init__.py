"""Reaching a machine: the channel to its agent, and file transfer over it."""
