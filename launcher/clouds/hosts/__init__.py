"""The hosts cloud: the user's own machines, over the system's ssh."""
