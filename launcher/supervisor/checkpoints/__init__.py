"""The supervisor's side of checkpoints: finding, backing up and restoring them."""
