"""Renting a run's machines, and noticing when one is lost."""
