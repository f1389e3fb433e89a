"""Pure functions from a spec and machine facts to commands and environment."""
