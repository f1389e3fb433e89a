"""What the user asked for, checked and frozen: job files, config, schedules, recipes."""
