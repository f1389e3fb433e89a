"""Which code a run has: its git commit, and the uncommitted changes to the synced files."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common import masking
from ..common.state_files import write_private
from ..remote.selection import Selection, git, skipper

_MOST_FILES = 200
_LARGEST_FILE = 10**6
# These go by name alone, even where the user has forgotten to ignore them.
_CREDENTIALS = re.compile(
    r"(?i)\.env.*|.*\.(env|pem|key|p12|pfx)|[._]netrc|\.(pypirc|npmrc|s3cfg|git-credentials)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|kaggle\.json"
    r"|(.*[._-])?(secrets?|credentials?|token|api[_-]?keys?)(\.(json|ya?ml|toml|ini|cfg|txt))?"
)
_CREDENTIAL_FOLDERS = {".aws", ".ssh", ".kube", ".docker", ".aliyun", "secrets", ".secrets"}
# A private key; the tokens of Hugging Face, GitHub, AWS, Alibaba Cloud and model APIs; a password
# in an address; and a long value with a digit under a name such as `api_key`.
_CREDENTIAL_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
    rb"|\b(hf_[A-Za-z0-9]{30}|gh[pousr]_\w{30}|github_pat_\w{30}|(AKIA|ASIA|LTAI)[A-Za-z0-9]{12})"
    rb"|\bsk-[\w-]{30}|://[\w.%-]{1,64}:[^\s/@${<]{4,200}@"
    rb"|(?i:key|token|secret|password)\\?[\"']?\]? ?[:=] ?\\?[\"']?"
    rb"(?=[A-Za-z/+]{0,40}\d)[A-Za-z0-9/+]{20}"
)
# A plain patch, whatever the user's git settings. A text conversion may decrypt a file.
_DIFF = (
    *("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--no-relative"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
)


@dataclass(frozen=True)
class Checkout:
    """The state of the repository around a synced folder. Paths start at `top`."""

    top: Path
    commit: str
    changed: Sequence[str]  # Tracked files that were edited, added or deleted.
    untracked: Sequence[str]

    @property
    def is_dirty(self) -> bool:
        return bool(self.changed or self.untracked)


def checkout_of(selection: Selection) -> Checkout | None:
    """Return None if the folder is not under git, or there is no commit yet."""
    root = selection.root
    if not any((parent / ".git").exists() for parent in (root, *root.parents)):
        return None
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        top = Path(os.fsdecode(_output(root, "rev-parse", "--show-toplevel")).removesuffix("\n"))
        commit = _output(root, "rev-parse", "--verify", "HEAD").decode().strip()
        if git(root, "check-ignore", "-q", ".").returncode == 0 and not _names(root, "ls-files"):
            return None
        synced, skip = {entry.path for entry in selection.entries}, skipper(root, [])
        changed = _names(root, "diff", "--name-only", "--no-renames", "--relative", "HEAD")
        untracked = _names(root, "ls-files", "--others", "--exclude-standard")
        return Checkout(
            top,
            commit,
            [os.path.relpath(root / name, top) for name in changed if not skip(name)],
            [os.path.relpath(root / name, top) for name in untracked if name in synced],
        )
    return None


def write_patch(checkout: Checkout, secrets: Sequence[str], target: Path) -> None:
    """Write the uncommitted changes for `git apply`, with these `secrets` masked."""
    heading = [f"Uncommitted changes on top of {checkout.commit}"]
    patches = []
    for number, name in enumerate([*checkout.changed, *checkout.untracked]):
        reason = "too many files" if number >= _MOST_FILES else _why_withheld(checkout.top, name)
        if not reason:
            is_tracked = number < len(checkout.changed)
            sides = (checkout.commit, "--") if is_tracked else ("--no-index", "--", os.devnull)
            patch = git(checkout.top, "--literal-pathspecs", *_DIFF, *sides, name).stdout
            if not patch or re.search(rb"^Binary files ", patch, re.MULTILINE):
                reason = "not text"
            elif len(patch) > 2 * _LARGEST_FILE:
                reason = "large"
            elif _CREDENTIAL_TEXT.search(patch):
                reason = "may hold credentials"
            else:
                patches.append(patch)
        if reason:
            heading.append(f"Left out ({reason}): {name!r}")
    text = os.fsencode("\n".join([*heading, "", ""])) + b"".join(patches)
    values = [*secrets, *(value for _, value in masking.likely_secrets())]
    write_private(str(target), masking.mask(text, masking.forms_of(values)))


def _why_withheld(top: Path, name: str) -> str:
    path = top / name
    if _CREDENTIALS.fullmatch(path.name) or _CREDENTIAL_FOLDERS.intersection(Path(name).parts):
        return "may hold credentials"
    if path.is_dir() and not path.is_symlink():
        return "a submodule"
    return "large" if path.is_file() and path.lstat().st_size > _LARGEST_FILE else ""


def _names(folder: Path, command: str, *arguments: str) -> list[str]:
    return os.fsdecode(_output(folder, command, "-z", *arguments, "--")).split("\0")[:-1]


def _output(folder: Path, *arguments: str) -> bytes:
    done = git(folder, *arguments)
    done.check_returncode()
    return done.stdout
