"""Real Docker and Podman engines in test hosts, a real registry in another, and images for them.

The programs are Debian's, unpacked by scripts/environment.sh. Nothing starts outside a test host.
"""

import gzip
import hashlib
import io
import ipaddress
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import bcrypt
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support import eventually

from .bed import UID, USER, Host

ADDRESS = "10.77.0.253"  # Cloud hosts have a route to it.
ECR = "123456789012.dkr.ecr.us-east-1.amazonaws.com"
ACR = "team-registry-vpc.cn-hangzhou.cr.aliyuncs.com"
LOGIN = ("tester", "a pass:word's $VALUE")
# To keep the images small, torch is not in them. This mount brings it.
TORCH = ("--container-mount", f"{sysconfig.get_path('purelib')}:/opt/packages:ro")
# Cloud hosts cannot make devices, so neither can their containers.
ON_CLOUD_HOSTS = ("--container-option=--cap-drop=MKNOD",)

_PROGRAMS = ("bash", "sh", "cat", "env", "id", "ls", "mkdir", "sed", "sleep", "touch")
_VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
_LEFT_OUT = re.compile(
    r"/(site-packages|test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|config-.*|.*opt-\d\.pyc)$"
)
_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


@contextmanager
def control_group():
    """Yield a group for the engines' containers. Leave the block once their hosts have gone."""
    name = f"/gpulaunch-test-{os.urandom(4).hex()}"
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    tree = Path(next(row[1] for row in mounts if row[2] == "cgroup2") + name)

    def is_removed():
        for folder, _, _ in os.walk(tree, topdown=False):
            with suppress(OSError):  # Its last processes are still ending.
                os.rmdir(folder)
        return not tree.exists()

    try:
        yield name
    finally:
        eventually(is_removed)


class Engines:
    """Gives test hosts their engines."""

    def __init__(self, bed, tools, group):
        self.bed, self.tools, self.group = bed, tools.resolve(), group
        bed.shown.append(str(self.tools))

    def boot(self, count, engine="docker", **options):
        """Boot hosts on which the user may use this engine."""
        hosts = self.bed.boot(count, **options)
        with ThreadPoolExecutor() as pool:
            list(pool.map(getattr(self, f"_add_{engine}"), hosts))
        return hosts

    def docker(self, host, arguments):
        """Return what the host's own docker command prints."""
        return host.root(f"/usr/local/bin/docker {arguments}").strip()

    def offer_to(self, cloud, is_installed=True):
        """Give a cloud's later machines Docker as a service, or an apt-get that installs it."""
        unit = "[Service]\nExecStart=/usr/bin/start-docker\n[Install]\nWantedBy=multi-user.target\n"
        link = f"ln -s {self.tools}/usr/bin/docker /usr/bin"
        names = f"echo {ADDRESS} {ECR} {ACR} >>/etc/hosts"
        cloud.programs |= {
            "start-docker": f"#!/bin/sh\n{names}\n{self._links()}\nexec {self._dockerd()}\n",
            "../../etc/systemd/system/docker.service": unit,
        }
        if is_installed:
            cloud.programs["docker"] = f'#!/bin/sh\nexec {self.tools}/usr/bin/docker "$@"\n'
        else:
            install = f'case "$*" in *"install docker.io") {link};; *update) ;; *) exit 100;; esac'
            cloud.programs["apt-get"] = f"#!/bin/sh\n{install}\n"

    def _add_docker(self, host):
        host.root(
            f"{_PRIVATE_FILES}\n{self._links()}\n"
            f"PATH=/usr/local/bin:$PATH setsid {self._dockerd()} >/run/log 2>&1 </dev/null &"
        )
        eventually(lambda: "API listen" in host.root("cat /run/log"))

    def _add_podman(self, host):
        """The user becomes root, since test hosts have none of the ids that Podman gives others."""
        libraries = self.tools / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
        wrapper = (
            f"#!/bin/sh\nexport LD_LIBRARY_PATH={libraries} SSL_CERT_FILE=/run/registry.pem\n"
            f'exec {self.tools}/usr/bin/${{0##*/}} "$@"'
        )
        settings = (
            '[engine]\ncgroup_manager="cgroupfs"\nevents_logger="file"\nruntime="runc"\n'
            "[containers]\ndefault_ulimits=[]\npids_limit=0"
        )
        host.root(f"""{_PRIVATE_FILES}
{self._links()}
cd /usr/local/bin; rm docker; echo '{wrapper}' >podman; chmod 755 podman; cp podman conmon
mkdir -p /etc/containers; cp {self.tools}/etc/containers/policy.json /etc/containers
echo '{settings}' >/etc/containers/containers.conf
sed -i s/:{UID}:{UID}:/:0:0:/ /etc/passwd; chown -R 0:0 /home/{USER}""")

    def _links(self):
        """Return shell text that puts Docker's programs on PATH, and gives it what it needs."""
        programs = f"{self.tools}/usr/bin"
        return (
            f"mkdir -p /usr/local/bin; ln -sf {programs}/docker {programs}/containerd* "
            f"{self.tools}/usr/sbin/runc {self.tools}/usr/sbin/dockerd /usr/local/bin; "
            "[ -f /sys/fs/cgroup/cgroup.procs ] || mount -t cgroup2 none /sys/fs/cgroup; "
            f"echo '{_certificate().decode()}' >/run/registry.pem"
        )

    def _dockerd(self):
        return (
            "env SSL_CERT_FILE=/run/registry.pem dockerd --bridge none --storage-driver overlay2 "
            "--iptables=false --ip-forward=false --exec-opt native.cgroupdriver=cgroupfs "
            f"--cgroup-parent {self.group}/$(hostname) --group 1000"
        )


# A plain test host shares these folders with this computer, and an engine writes to them.
_PRIVATE_FILES = """\
mkdir /run/etc /run/etc-work; mount -t tmpfs none /var/lib; mount -t tmpfs none /var/cache
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work none /etc
cp /run/host/passwd /run/host/group /run/host/hosts /run/host/nsswitch.conf /etc"""


class Registry:
    """Docker's registry on a host of its own. It speaks TLS, and wants a login."""

    def __init__(self, bed, tools, logins=(LOGIN,)):
        self._host = Host(bed, int(ADDRESS.rpartition(".")[2]))
        self._tools = tools.resolve()
        self._logins = logins
        self.certificate = self._host.folder / "etc/registry.pem"

    def __enter__(self):
        etc = self._host.folder / "etc"
        self.certificate.write_bytes(_certificate())
        self.accept(*self._logins)
        tls = dict.fromkeys(("certificate", "key"), "/run/host/registry.pem")
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": "/tmp/registry"}},
            "http": {"addr": ":443", "tls": tls},
            "auth": {"htpasswd": {"realm": "bed", "path": "/run/host/htpasswd"}},
        }
        (etc / "registry.yml").write_text(json.dumps(config))
        self._host.start()
        serve = f"{self._tools}/usr/bin/docker-registry serve /run/host/registry.yml"
        self._host.root(
            f"ip route add default dev {self._host.interface}; "
            f"setsid {serve} >/run/host/registry.log 2>&1 </dev/null &"
        )
        eventually(lambda: ":443 " in self._host.root("ss -Hltn"))
        return self

    def __exit__(self, *_):
        self._host.kill()

    def accept(self, *logins):
        """Take these logins from now on, and no others."""
        lines = (
            f"{u}:{bcrypt.hashpw(p.encode(), bcrypt.gensalt(4)).decode()}\n" for u, p in logins
        )
        (self._host.folder / "etc/htpasswd").write_text("".join(lines))

    def stall(self):
        """Never answer a request for a layer that it has now."""
        links = "/tmp/registry/docker/registry/v2/repositories/*/_layers/*/*/link"
        self._host.root(f"for link in {links}; do rm $link; mkfifo $link; done")

    def push(self, name, files=None, parts=("shell", "python"), architecture=None):
        """Store an image of these `parts` and further files, as `name`. Return its digest."""
        path, _, tag = name.partition(":")
        layers = [*map(_part, parts), _layer(files or {"etc/edition": tag.encode()})]
        machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        env = ["PATH=/opt/python/bin:/usr/bin", "LD_LIBRARY_PATH=/opt/python/lib", "OF_IMAGE=yes"]
        env += ["LC_GPULAUNCH_TESTS=1"] if "LC_GPULAUNCH_TESTS" in os.environ else []
        config = {
            "architecture": architecture or machine,
            "os": "linux",
            "config": {"Env": env, "Entrypoint": ["/no/such/entrypoint"]},
            "rootfs": {"type": "layers", "diff_ids": [plain for plain, _ in layers]},
        }
        with requests.Session() as session:
            session.trust_env, session.auth, session.verify = False, LOGIN, str(self.certificate)
            url = f"https://{ADDRESS}/v2/{path}"

            def upload(data, kind):
                place = session.post(f"{url}/blobs/uploads/").headers["Location"]
                session.put(place, data, params={"digest": _digest(data)}).raise_for_status()
                media = f"application/vnd.docker.{kind}"
                return {"mediaType": media, "size": len(data), "digest": _digest(data)}

            manifest = {
                "schemaVersion": 2,
                "mediaType": _MANIFEST,
                "config": upload(json.dumps(config).encode(), "container.image.v1+json"),
                "layers": [upload(data, "image.rootfs.diff.tar.gzip") for _, data in layers],
            }
            data, headers = json.dumps(manifest).encode(), {"Content-Type": _MANIFEST}
            session.put(f"{url}/manifests/{tag}", data, headers=headers).raise_for_status()
        return _digest(data)


@cache
def _part(name):
    """A layer with this computer's bash and a few programs, or with the tests' own Python."""
    if name == "shell":
        paths = {f"usr/bin/{each}": Path(shutil.which(each, path="/usr/bin")) for each in _PROGRAMS}
        own = {"etc/passwd": b"root:x:0:0::/root:/bin/bash\n", "etc/group": b"root:x:0:\n"}
        own |= {folder: f"usr/{folder}" for folder in ("bin", "lib", "lib64")}
        return _layer(
            paths | own | _libraries(paths.values()), folders={"tmp": 0o1777, "root": 0o700}
        )
    base = Path(sys.base_prefix)
    paths = {"opt/python/bin/python3": base / "bin" / _VERSION}
    paths |= {f"opt/python/lib/{p.name}": p for p in base.glob("lib/libpython3.*.so.*")}
    for parent, folders, files in os.walk(base / "lib" / _VERSION):
        folders[:] = [each for each in folders if not _LEFT_OUT.search(f"/{each}")]
        kept = (Path(parent, each) for each in files if not _LEFT_OUT.search(f"/{each}"))
        paths |= {f"opt/python/{path.relative_to(base)}": path for path in kept}
    packages = f"opt/python/lib/{_VERSION}/site-packages"
    own = {f"{packages}/torch.pth": b"/opt/packages\n"}
    if "LC_GPULAUNCH_TESTS" in os.environ:
        speedup = Path(__file__).parents[1] / "speedups/quick_torch_import.py"
        own |= {
            f"{packages}/{speedup.name}": speedup,
            f"{packages}/q.pth": b"import " + speedup.stem.encode(),
        }
    system = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
    for_torch = [system / name for name in ("libstdc++.so.6", "libdl.so.2", "librt.so.1")]
    for_torch += [system / name for name in ("libpthread.so.0", "libutil.so.1")]
    binaries = [path for path in paths.values() if ".so" in path.name] + for_torch
    return _layer(paths | own | _libraries(binaries) | {str(p)[1:]: p for p in for_torch})


def _libraries(programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    found = re.findall(r"\s(?:/usr)?(/lib\S+) \(0x", listing)
    return {f"usr{path}": Path(path) for path in found}


def _layer(files, folders=None):
    """Return its plain digest, and it compressed. A file is a Path, bytes, or a link's target."""
    plain = io.BytesIO()
    folders = {str(p): 0o755 for name in files for p in Path(name).parents[:-1]} | (folders or {})
    with tarfile.open(fileobj=plain, mode="w") as tar:
        for name, mode in sorted(folders.items()):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            tar.addfile(entry)
        for name, content in files.items():
            entry, data = tarfile.TarInfo(name), b""
            entry.mode = 0o755
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            elif isinstance(content, Path):  # With its time, by which compiled Python stays valid.
                data, entry.mtime = content.read_bytes(), int(content.stat().st_mtime)
            else:
                data = content
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return _digest(plain.getvalue()), gzip.compress(plain.getvalue(), 0, mtime=0)


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@cache
def _certificate():
    """One that is its own authority, followed by its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, pem = x509.Name.from_rfc4514_string("CN=test registry"), serialization.Encoding.PEM
    address = x509.IPAddress(ipaddress.ip_address(ADDRESS))
    names = x509.SubjectAlternativeName([address, x509.DNSName(ECR), x509.DNSName(ACR)])
    times = (now - timedelta(days=1), now + timedelta(days=1))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *times)
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return certificate.public_bytes(pem) + key.private_bytes(pem, *plain)
