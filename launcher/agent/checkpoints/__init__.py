"""The machines' side of checkpoints: noticing, replicating, uploading and restoring."""
