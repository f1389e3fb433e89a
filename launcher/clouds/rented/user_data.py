"""What a machine is told before it first boots: its keys, and the watchdog that ends it in time."""

import gzip
import json
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from ... import kept_code
from .access import Pair, Secrets

_PROGRAM = "/usr/local/lib/gpulaunch/guard.py"
_SETTINGS = "/etc/gpulaunch/guard.json"
SERVICE = "gpulaunch-guard.service"
_UNIT = f"""\
[Unit]
Description=Ends this machine at its gpulaunch deadline, or when its job is idle

[Service]
ExecStart=/usr/bin/env python3 -I -S {_PROGRAM} {_SETTINGS}
Restart=always
RestartSec=5
OOMScoreAdjust=-1000

[Install]
WantedBy=multi-user.target
"""
# An automatic update holds the package lock, which fails a set-up, and may replace the GPU driver.
_APT = 'APT::Periodic::Enable "0";\nDPkg::Lock::Timeout "600";\n'
# By default sshd drops some logins once ten are under way. A jump host gets one for each machine.
_MANY_LOGINS = {"path": "/etc/ssh/sshd_config.d/gpulaunch.conf", "content": "MaxStartups 300\n"}
_UNKNOWN = Secrets(
    "<the job's public key>", Pair("<a new host key>", "<its public half>"), "<a random key>"
)


def cloud_config(
    secrets: Secrets | None, settings: Mapping[str, Any], is_controller: bool = False
) -> str:
    """Return the user data, with the watchdog's settings. With no secrets it has placeholders."""
    source = kept_code.read("agent/watchdog.py").encode()
    program = b64encode(gzip.compress(source, mtime=0)).decode() if secrets else "<the watchdog>"
    secrets = secrets or _UNKNOWN
    config = {
        "ssh_deletekeys": True,
        "ssh_genkeytypes": ["ed25519"],
        "ssh_keys": {
            "ed25519_private": secrets.boot.private,
            "ed25519_public": secrets.boot.public,
        },
        "ssh_authorized_keys": [secrets.login],
        **({"disable_root": False} if settings["user"] == "root" else {}),
        "write_files": [
            {"path": _PROGRAM, "encoding": "gz+b64", "content": program},
            {
                "path": _SETTINGS,
                "permissions": "0600",
                "content": json.dumps({**settings, "key": secrets.watchdog}),
            },
            {"path": f"/etc/systemd/system/{SERVICE}", "content": _UNIT},
            {"path": "/etc/apt/apt.conf.d/99gpulaunch", "content": _APT},
            *([_MANY_LOGINS] if is_controller else []),
        ],
        "runcmd": [["systemctl", "enable", "--now", SERVICE]],  # It reloads the units too.
    }
    lines = (f"{key}: {json.dumps(value)}\n" for key, value in config.items())
    return "#cloud-config\n" + "".join(lines)
