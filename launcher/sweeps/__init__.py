"""A sweep as any process sees it: its plan, record, journal and results."""
