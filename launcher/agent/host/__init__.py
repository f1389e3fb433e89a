"""The machine itself: its health, disks and SSH keys, and wiping it."""
