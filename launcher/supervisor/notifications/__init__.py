"""Telling the URLs of --notify what happens to a run."""
