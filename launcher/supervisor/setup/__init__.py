"""Making machines ready for a run: code, data, secrets and set-up scripts."""
