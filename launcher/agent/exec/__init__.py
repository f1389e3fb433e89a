"""Running commands: their runners, shell sessions, processes and logs."""
