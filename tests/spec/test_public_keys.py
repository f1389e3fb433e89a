"""The keys of --team-keys."""

import pytest

from gpulaunch.clouds.rented.access import new_pair
from gpulaunch.errors import UsageError
from gpulaunch.spec import public_keys
from gpulaunch.spec.document import Value
from support import write

PAIR, OTHER = new_pair("ed25519"), new_pair("ed25519")


def parse(*items):
    return public_keys.parse(Value.of(list(map(str, items)), "--team-keys"))


def test_keys_are_read_from_text_and_files_without_their_comments(tmp_path):
    file = write(tmp_path / "the team's keys", f"# Team\r\n\r\n{OTHER.public}\tZoë's laptop \r\n")
    assert parse(f" {PAIR.public} me@here", file) == [PAIR.public, OTHER.public]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (PAIR.private, "a private key"),
        (PAIR.public[:-8], "damaged or cut short"),
        (PAIR.public.replace("ssh-ed25519", "ssh-rsa", 1), "damaged or cut short"),
        (f'command="true" {PAIR.public}\n', "no options before it"),
        ("# Nobody yet\n", "expected an SSH public key"),
    ],
    ids=["private", "cut", "mislabelled", "options", "empty"],
)
def test_anything_else_is_refused_without_being_repeated(tmp_path, text, problem):
    with pytest.raises(UsageError, match=problem) as raised:
        parse(write(tmp_path / "keys", text))
    assert "AAAA" not in str(raised.value)
