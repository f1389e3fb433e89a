"""When a boot times out, the user sees the machine's console, without its keys."""

import json

import pytest

from gpulaunch.clouds.rented import console
from gpulaunch.clouds.rented.access import new_pair

HURRIED = {"GPULAUNCH_BOOT_TIMEOUT": "3"}
PRINT = "SHA256:nThbg6kXUpJWGl7E1IGOCspRomTxdCARLviKw6E5SY8"


def secrets_in(instance):
    lines = instance.user_data.splitlines()[1:]
    config = {key: json.loads(text) for key, _, text in (line.partition(": ") for line in lines)}
    settings = next(f for f in config["write_files"] if f["path"].endswith("guard.json"))
    keys = config["ssh_keys"]
    return keys["ed25519_private"], keys["ed25519_public"], json.loads(settings["content"])["key"]


@pytest.mark.default_cloud("aws")
def test_the_console_is_shown_without_secrets_and_the_machines_go(user, cloud):
    def console_of(instance):
        lines = [*secrets_in(instance), instance.user_data, f"256 {PRINT} root@host (ED25519)"]
        return "\r\n".join([*lines, "[\x1b[0;1;31mFAILED\x1b[0m] Failed to mount /data."])

    cloud.console_of, cloud.sshd_delay = console_of, 1000
    said = user.up(machines=1, env=HURRIED, status=3).stderr
    assert "[FAILED] Failed to mount /data." in said and "did not accept a login" in said
    [instance] = cloud.instances.values()
    private, public, watchdog = secrets_in(instance)
    hidden = [*private.splitlines()[1:-1], public.split()[1], watchdog, PRINT[7:], "\x1b"]
    assert not [text for text in hidden if text in said]
    user.has_nothing()


@pytest.mark.full
def test_a_console_that_may_not_be_read_changes_nothing_else(user, cloud):
    cloud.sshd_delay = 1000
    for action in ("GetConsoleOutput", "GetInstanceConsoleOutput"):
        cloud.fail(action, "denied", 100)
    said = user.up(machines=1, env=HURRIED, status=3).stderr
    assert "cannot be read" in said and "did not accept a login" in said
    user.has_nothing()


def test_keys_that_are_not_ours_are_left_out_too_even_if_their_start_is_cut_off():
    pair = new_pair("ed25519")
    text = "\n".join(
        [
            pair.private.split("\n", 2)[2],
            "Generating public/private ed25519 key pair.",
            "+--[ED25519 256]--+\n|    .o+=o.  E    |\n+----[SHA256]-----+",
            "ci-info: | ssh-rsa | " + ":".join(["ab"] * 32) + " | - |",
            pair.public,
            "pip install -i https://me:hunter2@mirror.example/simple",
            "export HF_TOKEN=hunter3",
            "Random password: hunter4",
            "Started /usr/lib/systemd/system/systemd-networkd-wait-online.service",
        ]
    )
    shown = "\n".join(console.excerpt(text, []))
    hidden = [*pair.private.splitlines()[2:-1], pair.public.split()[1], "hunter", "ab:ab", ".o+="]
    assert not [text for text in hidden if text in shown]
    assert "Generating public" in shown and "mirror.example" in shown
    assert "/usr/lib/systemd/system/systemd-networkd-wait-online.service" in shown


def test_a_long_console_is_cut_to_its_failures_and_its_end():
    lines = ["a", "Kernel panic - not syncing", *(f"line {n}" for n in range(500))]
    shown = console.excerpt("\n".join(lines), [])
    assert shown[:2] == ["Kernel panic - not syncing", "..."]
    assert shown[-1] == "line 499" and len(shown) < 50
