"""Tasks and sets of tasks: bring up, set up, run, transfer, release."""
