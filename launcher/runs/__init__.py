"""A run as any process sees it: planning, submitting, its record, its logs and its limits."""
