"""A run whose supervisor is on a controller, as the client sees it."""
