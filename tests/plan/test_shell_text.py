"""Shell text is tested by running it."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulaunch.plan import shell

texts = st.text(
    st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("'\"$\\ =!~`\n")
)


def run(script, **env):
    output = subprocess.check_output(["bash", "-c", script], env={"PATH": os.defpath, **env})
    return output.decode().split("\0")[:-1]


@given(st.lists(texts, min_size=1))
def test_words_arrive_as_they_are(words):
    assert run(shell.join(["printf", r"%s\0", *words])) == words


@settings(max_examples=50)
@given(texts, texts, texts)
def test_a_variable_can_stand_inside_any_word(before, value, after):
    word = before + shell.variable("port") + after
    assert run(shell.join(["printf", r"%s\0", word]), port=value) == [before + value + after]


@pytest.mark.parametrize(
    ("written", "old", "expected"),
    [
        ("ab$cd", "old", "ab$cd"),
        ("$HOME/$(id)`id`", "old", "$HOME/$(id)`id`"),
        ("/opt/x:$V", "a b", "/opt/x:a b"),
        ("/opt/x:$V", None, "/opt/x"),
        ("${V}:/opt/x", None, "/opt/x"),
        ("${V}:/opt/x", "a", "a:/opt/x"),
        ("-g $V $VV", "-O2", "-g -O2 $VV"),
        ("", "old", ""),
    ],
)
def test_only_a_variables_own_name_is_expanded(written, old, expected):
    lines = shell.exports(shell.user_variables({"V": written}))
    assert run(f'{lines[0]}; printf "%s\\0" "$V"', **({"V": old} if old else {})) == [expected]
