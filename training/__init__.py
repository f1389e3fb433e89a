"""Code that runs inside training processes. Importing this package does not import torch."""
