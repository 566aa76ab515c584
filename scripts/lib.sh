# shellcheck shell=sh
# Shared by scripts/demo and scripts/test: installing what a Debian or Ubuntu machine lacks, and saying so.

cd "$(dirname "$0")/.." || exit
PATH=$PATH:/usr/sbin:/sbin
PYTHON=${PYTHON:-python3}
packages=

say() { printf '%s\n' "$*" >&2; }
fail() { say "error: $1"; say "  fix: $2"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

# want PROGRAM PACKAGE: note the package, if the program is missing.
want() { has "$1" || packages="$packages $2"; }

# What every use of hvdctr needs: ssh, a container runtime, and a way to make the CPU image's base.
want_basics() {
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "hvdctr needs Python 3.10 or later" "install one, and name it in PYTHON"
    "$PYTHON" -c 'import ensurepip, venv' 2>/dev/null || packages="$packages python3-venv"
    [ -s /etc/ssl/certs/ca-certificates.crt ] || packages="$packages ca-certificates"
    want ssh openssh-client
    docker version >/dev/null 2>&1 || has enroot || want bwrap bubblewrap
    if has apt-get; then
        want mmdebstrap mmdebstrap
        [ "$(id -u)" = 0 ] || want newuidmap uidmap
        [ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || packages="$packages debian-archive-keyring"
    fi
}

# shellcheck disable=SC2086 # $packages is a list of words
install_packages() {
    [ -n "$packages" ] || return 0
    has apt-get || fail "this machine lacks:$packages" "install them with its package manager, and run this again"
    as_root=
    if [ "$(id -u)" != 0 ]; then
        has sudo || fail "this machine lacks:$packages" "have root run: apt-get install$packages"
        as_root=sudo
    fi
    say "Installing with ${as_root:+sudo }apt-get:$packages"
    $as_root apt-get update -qq || say "warning: some package lists could not be updated"
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null ||
        fail "apt-get could not install:$packages" "see its words above"
    # Debian starts a server as it installs it. The tests start their own, and nobody asked for one on this machine.
    for each in $packages; do
        case $each in
        openssh-server) services="ssh.socket ssh.service" ;;
        docker-registry) services=docker-registry.service ;;
        munge | slurmctld | slurmd) services=$each.service ;;
        *) continue ;;
        esac
        say "Turning off the service that came with $each"
        $as_root systemctl disable --now $services >/dev/null 2>&1 || true
    done
    packages=
}

stamp() { pwd; cksum pyproject.toml "$1"; }

# is_installed LOCK: whether .venv was made here from today's version of this lock file.
is_installed() { [ "$(cat .venv/installed 2>/dev/null)" = "$(stamp "$1")" ]; }

# install_hvdctr LOCK [PIP'S OPTIONS]
install_hvdctr() {
    ! is_installed "$1" || return 0
    say "Installing hvdctr and the Python packages in $1 into $(pwd)/.venv"
    "$PYTHON" -m venv --clear .venv
    .venv/bin/pip install --quiet --disable-pip-version-check --require-hashes -r "$@"
    .venv/bin/pip install --quiet --disable-pip-version-check --no-deps --editable .
    stamp "$1" >.venv/installed
}
