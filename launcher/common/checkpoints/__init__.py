"""Checkpoint formats and rules on which the supervisor and the machines must agree."""
