"""One attempt: starting the workers, watching them, and finding why they ended."""
