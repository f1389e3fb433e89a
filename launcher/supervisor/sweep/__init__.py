"""A sweep's dispatcher, which runs where a supervisor would: on the client or a controller."""
