"""The ImageNet trainer: run it with python -m gpulaunch_training.imagenet."""
