"""Downloading or storing a run's results, and ending the run."""
