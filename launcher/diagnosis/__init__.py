"""Finding why a run failed or is stuck: health checks, stacks and root causes."""
