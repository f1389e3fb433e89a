"""Getting data onto a machine, from a bucket or an archive."""
