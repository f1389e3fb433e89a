"""Moving a run's supervisor to a controller, and what keeps it going there."""
