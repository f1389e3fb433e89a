"""Guessing from a file's path whether it holds a script's saved state. No I/O."""

from __future__ import annotations

import re

from .quiescence import has_draft_suffix, is_log

_FORMAT = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|keras|pdparams)(\.tar)?$")
_WORD = re.compile(r"ckpt|checkpoint|snapshot")
_STEM = re.compile(r"(^|[/_-])(state|model|weights|best|last|latest|optimizer)[\d_-]*(\.\w+)?$")
_OTHER_FORMAT = re.compile(r"\.(py|pyc|sh|so|md|html|png|jpe?g|gif|svg|pdf|mp4|ya?ml|lock)$")
_DOWNLOADED = re.compile(r"(^|/)(data|datasets?|[^/]*cache[^/]*|models--[^/]*)/")
_NOTES = re.compile(
    r"(^|/)(\.hydra/.*|(\w*(config|args|hparams|opts?|log|metrics)|stdout|stderr)"
    r"\.(json|ya?ml|txt))$|\.(png|jpe?g|gif|svg|pdf)$"
)


def looks_like_checkpoint(path: str) -> bool:
    """Guess whether a file in an ordinary folder is part of a checkpoint."""
    path = path.lower()
    if not can_resume_from(path) or _OTHER_FORMAT.search(path) or _DOWNLOADED.search(path):
        return False
    return any(pattern.search(path) for pattern in (_FORMAT, _WORD, _STEM))


def can_resume_from(path: str) -> bool:
    """Guess whether a file in a checkpoint folder is saved state, and not a log or the settings.

    Many scripts write those, or download their data, before their first save.
    """
    if _DOWNLOADED.search(path) and not _FORMAT.search(path):
        return False
    return not (is_log(path) or has_draft_suffix(path) or _NOTES.search(path))
