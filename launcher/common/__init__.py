"""What both the launcher and the agent run: standard library only, Python 3.8 or later."""
