# Sourced by the other scripts. `prepare EXTRAS` makes sure that $venv holds the project with those
# extras, and does nothing while pyproject.toml and this file are unchanged.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
torch=torch==2.13.0

find_python() {
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.{11,12,13,14} python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: gpulaunch needs Python 3.11 or later. Install it, or name it in \$PYTHON." >&2
    return 2
}

prepare() {
    local extras=$1 stamp=$venv/installed-$1 wanted python
    wanted="$root $(cat "$root/pyproject.toml" "$root/scripts/environment.sh" | cksum)"
    [[ -x $venv/bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    echo "Setting up $venv (first use only; this takes a few minutes)" >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv --clear "$venv" >&2
    fi
    (cd "$root" && "$venv/bin/python" -m pip install --quiet "$torch" --editable ".[$extras]" >&2)
    compile_source
    echo "$wanted" >"$stamp"
}

# pip compiles what it installs, but not an editable project; under PYTHONDONTWRITEBYTECODE nothing
# ever would, and each start would take twice as long.
compile_source() {
    "$venv/bin/python" -m compileall -q "$root/launcher" "$root/training"
}

# See tests/speedups/quick_torch_import.py. Outside the tests it is never loaded.
install_test_speedups() {
    local packages
    packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    cp -p "$root/tests/speedups/quick_torch_import.py" "$packages"
    "$venv/bin/python" -m compileall -q "$packages/quick_torch_import.py"
    echo 'import os; "LC_GPULAUNCH_TESTS" in os.environ and __import__("quick_torch_import")' \
        >"$packages/quick_torch_import.pth"
}

# Installs, where it can, the real programs that tests run against. A test whose program is missing
# is skipped with the reason, or fails when CI=true.
prepare_test_programs() {
    install_from_debian sshd:openssh-server ssh:openssh-client rsync:rsync mpirun:openmpi-bin \
        ip:iproute2 ps:procps git:git tcsh:tcsh zsh:zsh fish:fish sudo:sudo nft:nftables tmux:tmux \
        g++:build-essential rclone:rclone mkfs.ext4:e2fsprogs
    unpack_cloud_init || echo "Could not fetch cloud-init" >&2
    unpack_container_engines || echo "Could not fetch Docker and Podman" >&2
    install_from_conda_forge conda:conda python38:python=3.8 openmpi5:openmpi=5 rclone:rclone \
        seaweedfs:seaweedfs
    install_horovod_frameworks
}

# Each argument is PROGRAM:PACKAGE. Only root installs, and only what is missing.
install_from_debian() {
    local pair missing=()
    for pair in "$@"; do
        PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    if ((${#missing[@]})) && [[ $EUID == 0 ]] && command -v apt-get >/dev/null; then
        echo "Installing ${missing[*]}" >&2
        { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y \
            --no-install-recommends "${missing[@]}"; } >/dev/null || echo "That failed" >&2
    fi
}

# Each argument is NAME:PACKAGE, and gets the environment $venv/tools/NAME.
install_from_conda_forge() {
    local pair
    command -v micromamba >/dev/null || return 0
    for pair in "$@"; do
        [[ -f $venv/tools/${pair%%:*}.done ]] && continue
        echo "Installing ${pair#*:} from conda-forge" >&2
        rm -rf "$venv/tools/${pair%%:*}"
        micromamba create --quiet --yes --override-channels --channel conda-forge \
            --prefix "$venv/tools/${pair%%:*}" "${pair#*:}" >/dev/null &&
            touch "$venv/tools/${pair%%:*}.done" || echo "That failed" >&2
    done
}

# The first argument names the folder $venv/tools/NAME, and the others are for pip. Tests put such a
# folder before the installed packages.
install_packages() {
    local name=$1 folder=$venv/tools/$1
    shift
    [[ -f $folder.done ]] && return
    echo "Installing $name" >&2
    rm -rf "$folder"
    "$venv/bin/python" -m pip install --quiet --target "$folder" "$@" >&2 &&
        touch "$folder.done" || echo "That failed" >&2
}

# The oldest releases that auto-resume supports.
install_oldest_frameworks() {
    install_packages oldest-frameworks --no-deps 'transformers==4.57.*' 'huggingface_hub==0.36.*' \
        'tokenizers==0.22.*' 'lightning==2.4.*'
}

# The last Lightning with a Horovod strategy, which needs pkg_resources; and Keras 3.
# Outside a site-packages, job.call would take them for the user's own modules, and send them.
install_horovod_frameworks() {
    install_packages lightning1/site-packages --no-deps 'pytorch-lightning==1.9.5' 'setuptools<81'
    install_packages keras3/site-packages --no-deps 'keras==3.*' h5py ml_dtypes namex optree
}

# Tests need only its schema validator. Installing the package would enable its boot services.
unpack_cloud_init() {
    local folder=$venv/tools/cloud-init package
    [[ -f $folder.done ]] || ! command -v apt-get >/dev/null && return
    rm -rf "$folder" && mkdir -p "$folder"
    (
        cd "$folder"
        fetch() { apt-get download -qq cloud-init python3-configobj 2>/dev/null; }
        fetch || { apt-get update -qq && fetch; } || exit
        for package in *.deb; do dpkg-deb --extract "$package" . || exit; done
    ) && touch "$folder.done"
}

# Docker, Podman and a registry, with the packages that they need and this computer lacks. They are
# only unpacked, so no service starts: the tests run them inside test hosts.
unpack_container_engines() {
    local folder=$venv/tools/containers package
    [[ -f $folder.done ]] || ! command -v apt-get >/dev/null && return
    rm -rf "$folder" && mkdir -p "$folder"/usr/{bin,sbin,lib}
    (
        cd "$folder"
        ln -s usr/bin usr/sbin usr/lib .
        wanted=(docker.io containerd runc tini docker-registry podman conmon)
        fetch() {
            lacking=$(apt-get install -s --no-install-recommends "${wanted[@]}") &&
                apt-get download -qq "${wanted[@]}" \
                    $(awk '/^Inst/ && $3 !~ /^\[/ {print $2}' <<<"$lacking") 2>/dev/null
        }
        fetch || { apt-get update -qq && fetch; } || exit
        for package in *.deb; do
            dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink || exit
        done
        rm ./*.deb
    ) && touch "$folder.done"
}
