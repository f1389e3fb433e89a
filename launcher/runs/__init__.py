"""Runs: their records, their supervisor, their logs and their results."""
