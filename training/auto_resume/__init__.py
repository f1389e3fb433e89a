"""Saves, stops and resumes scripts whose loop belongs to a framework, with no edit to them.

The worker's hook (`_hook/sitecustomize.py`) calls `install` of `transformers.py` or `lightning.py`
when a script imports that framework. Each adapts its framework to a `Session` (`session.py`).

The frameworks' own signal handlers are not used, because their ranks do not agree on a step.
"""
