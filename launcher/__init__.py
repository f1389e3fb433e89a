"""Launch distributed training on a cluster of GPU machines."""

__version__ = "0.1.0"
