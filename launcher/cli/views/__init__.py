"""How plans and runs are shown on a terminal."""
