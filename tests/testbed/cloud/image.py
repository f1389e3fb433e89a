"""What is on a cloud host's disk before its first boot."""

import os
import shutil
import sys
import sysconfig
import venv
from dataclasses import dataclass, field
from pathlib import Path

from speedups import add_quick_torch_import

from ..bed import UID, key_exchange

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_GUEST = Path(__file__).with_name("guest")
_POWER = ("shutdown", "poweroff", "reboot", "halt", "init", "telinit", "runlevel")
_FOLDERS = "dev etc home mnt opt proc root run srv sys tmp usr var/lib var/log var/tmp"


@dataclass(frozen=True)
class Image:
    user: str = "ubuntu"
    pytorch: bool = False  # A virtual environment with torch, at /opt/pytorch.
    programs: dict = field(default_factory=dict)  # Scripts for /usr/bin, such as an nvidia-smi.
    driver: dict = field(default_factory=dict)  # The GPU driver's files, in /etc and /usr.

    @property
    def home(self):
        return "/root" if self.user == "root" else f"/home/{self.user}"

    @property
    def uid(self):
        return 0 if self.user == "root" else UID


def install(image, folder, name, environment):
    """Fill `disk`, the host's /, and `changes`, which lies over this computer's /etc and /usr."""
    disk, changes = folder / "disk", folder / "changes"
    for path in _FOLDERS.split():
        (disk / path).mkdir(parents=True)
    for path in ("bin", "sbin", "lib", "lib64"):
        (disk / path).symlink_to(f"usr/{path}")
    (disk / "var/run").symlink_to("/run")
    home = disk / image.home[1:]
    home.mkdir(exist_ok=True)
    os.chown(home, image.uid, image.uid)
    for path in ("etc/ssh", "etc/systemd", "etc/sudoers.d", "usr/local", "usr/lib/systemd"):
        (changes / path).mkdir(parents=True)
        os.setxattr(changes / path, "trusted.overlay.opaque", b"y")
    for path in ("etc/systemd/system", "etc/ssh/sshd_config.d", "usr/local/bin", "usr/local/sbin"):
        (changes / path).mkdir()
    (changes / "usr/local/lib").mkdir()
    for path, text in _settings(image, name, environment).items():
        _write(changes / "etc" / path, text, 0o440 if path in ("sudoers", "shadow") else 0o644)
    _install_stand_ins(changes / "usr")
    for path, content in image.driver.items():
        _write(changes / path, "", 0o755)
        (changes / path).write_bytes(content)
    for program, text in image.programs.items():
        _write(changes / "usr/bin" / program, text, 0o755)
    if image.pytorch:
        _install_pytorch(disk / "opt/pytorch")


def _settings(image, name, environment):
    user = [] if image.user == "root" else [image.user]
    variables = {"PATH": PATH, **environment}
    return {
        "passwd": "root:x:0:0::/root:/bin/bash\nsshd:x:100:100::/run/sshd:/bin/false\n"
        + "".join(f"{name}:x:{UID}:{UID}::{image.home}:/bin/bash\n" for name in user),
        "shadow": "".join(f"{name}:*:20000::::::\n" for name in ("root", "sshd", *user)),
        "group": "root:x:0:\ntty:x:5:\n" + "".join(f"{name}:x:{UID}:\n" for name in user),
        "hosts": f"127.0.0.1 localhost\n127.0.1.1 {name}\n",
        "hostname": f"{name}\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
        "environment": "".join(f'{key}="{value}"\n' for key, value in variables.items()),
        "sudoers": f'Defaults env_reset, use_pty, secure_path="{PATH}"\n'
        + "".join(f"{name} ALL=(ALL) NOPASSWD:ALL\n" for name in ("root", *user)),
        "pam.d/sudo": "auth required pam_permit.so\naccount required pam_permit.so\n"
        "session required pam_env.so readenv=1 user_readenv=0\n",
        "ssh/sshd_config": "Include /etc/ssh/sshd_config.d/*.conf\nUsePAM no\nPrintMotd no\n"
        f"PasswordAuthentication no\nSubsystem sftp internal-sftp\n{key_exchange()}\n"
        f"SetEnv {' '.join(f'{key}={value}' for key, value in variables.items())}\n",
    }


def _install_stand_ins(usr):
    """They take the very paths of the real programs, which a host therefore cannot name."""
    _write(usr / "bin/systemctl", (_GUEST / "client.py").read_text(), 0o755)
    (usr / "sbin").mkdir()
    for path in (*(f"sbin/{name}" for name in _POWER), "bin/cloud-init", "bin/systemd"):
        (usr / path).symlink_to("/usr/bin/systemctl")


def _install_pytorch(prefix):
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    python = Path(sys.base_prefix, "bin", version)
    _write(prefix / "pyvenv.cfg", f"home = {python.parent}\ninclude-system-site-packages = false\n")
    # A bare path brings the packages, but not the hook through which tests import gpulaunch.
    packages = prefix / f"lib/{version}/site-packages"
    _write(packages / "torch.pth", sysconfig.get_path("purelib"))
    add_quick_torch_import(packages)
    activate = (Path(venv.__file__).parent / "scripts/common/activate").read_text()
    for key, value in {"DIR": "/opt/pytorch", "BIN_NAME": "bin", "PROMPT": "pytorch"}.items():
        activate = activate.replace(f"__VENV_{key}__", value)
    _write(prefix / "bin/activate", activate)
    for name in ("python", "python3", version):
        (prefix / "bin" / name).symlink_to(python)
    for name, module in {"torchrun": "torch.distributed.run", "pip": "pip"}.items():
        script = f'#!/bin/sh\nexec /opt/pytorch/bin/python -m {module} "$@"\n'
        _write(prefix / "bin" / name, script, 0o755)
    for folder, _, _ in os.walk(prefix):
        shutil.chown(folder, UID, UID)


def _write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
