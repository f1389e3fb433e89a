"""What only a run's supervisor process runs. `loop` is the place to start reading."""
