"""A machine's files: reading, writing, mirroring and relaying them."""
