"""The two ed25519 keys of a cluster: the one that logs in to workers, and the one that workers prove themselves with.

A key folder has OpenSSH's own file names, so it can be mounted as ~/.ssh in a container that runs a stock sshd.
"""

import base64
import contextlib
import hashlib
import os
import pwd
import re
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from hvdctr.core.errors import HvdctrError
from hvdctr.core.textfiles import read_text
from hvdctr.remote.common import folders
from hvdctr.remote.common.files import locked, write_private
from hvdctr.remote.host.keys import AUTHORIZED, FORMAT, FORMAT_FILE, HOST_KEY, IDENTITY, put_aside

_IDENTITIES = (IDENTITY, "id_ecdsa", "id_rsa")
_COMMENT = " hvdctr\n"  # ends each public key that we write
_UNENCRYPTED = b"openssh-key-v1\0\0\0\0\x04none"  # how such a key starts: see OpenSSH's PROTOCOL.key


@dataclass(frozen=True)
class KeyPair:
    private: str = field(repr=False)
    public: str

    @property
    def bare_public(self) -> str:
        """As "TYPE BASE64", without the comment."""
        return " ".join(self.public.split()[:2])

    @classmethod
    def generate(cls) -> "KeyPair":
        from cryptography.hazmat.primitives import serialization as how
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.generate()
        private = key.private_bytes(how.Encoding.PEM, how.PrivateFormat.OpenSSH, how.NoEncryption())
        public = key.public_key().public_bytes(how.Encoding.OpenSSH, how.PublicFormat.OpenSSH)
        return cls(private.decode(), public.decode() + _COMMENT)

    @classmethod
    def read(cls, path: Path) -> "KeyPair":
        private = read_text(path, "key").strip() + "\n"
        return cls(private, _stored_public(private, path) or _derived_public(private, path))


@dataclass(frozen=True)
class Keys:
    identity: KeyPair | None  # absent on a node that has only been sent keys
    authorized: str
    host: KeyPair | None  # absent from a folder of the user's own making
    folder: Path | None = None
    chosen: bool = False  # the user named these keys, so a stock sshd that takes them is a worker too

    @classmethod
    def generate(cls) -> "Keys":
        identity = KeyPair.generate()
        return cls(identity, identity.public, KeyPair.generate())

    def worker_files(self) -> dict[str, str]:
        """The files that a worker needs, by name. It never gets the private key that logs in."""
        assert self.host
        return {AUTHORIZED: self.authorized, HOST_KEY: self.host.private}


def default_folder() -> Path:
    return folders.config() / "keys"


def fingerprint(public: str) -> str:
    digest = hashlib.sha256(_blob(public)).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def _blob(public: str) -> bytes:
    """The first key in a list of public keys; empty if there is none."""
    found = re.search(r"(?<!\S)AAAA(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?(?!\S)", public)
    return base64.b64decode(found[0]) if found else b""


def find(ssh_dir: Path | None) -> Keys | None:
    """The keys in the named folder, or in ours."""
    folder = ssh_dir or default_folder()
    if os.path.exists(folder) and not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
        raise HvdctrError(f"{folder} is not a folder that you can read", "check the path, its owner and its mode")
    if (folder / FORMAT_FILE).is_file() and read_text(folder / FORMAT_FILE, "key format").strip() != FORMAT:
        raise HvdctrError(f"the keys in {folder} were written by a newer hvdctr", "upgrade hvdctr")
    identity = next((KeyPair.read(folder / name) for name in _IDENTITIES if (folder / name).is_file()), None)
    if identity is None and not (folder / AUTHORIZED).is_file():
        return None
    authorized = identity.public if identity else read_text(folder / AUTHORIZED, "key list")
    if not _blob(authorized):
        raise HvdctrError(f"{folder / AUTHORIZED} holds no whole key", "remove it, and distribute the keys again")
    host = KeyPair.read(folder / HOST_KEY) if (folder / HOST_KEY).is_file() else None
    return Keys(identity, authorized, host, folder, chosen=ssh_dir is not None)


def ensure(ssh_dir: Path | None) -> Keys:
    """The keys for starting workers, made now if there are none. A folder that has a key is only read."""
    found = find(ssh_dir) or _write_new(ssh_dir, replacing=False)
    if found.host:
        return found
    if ssh_dir is None:
        raise HvdctrError(f"{found.folder} has lost its host key", "run `hvdctr keys rotate`")
    return replace(found, host=ensure(None).host)


def rotate(ssh_dir: Path | None) -> Keys:
    """Make new keys. The old ones move to a folder inside the key folder."""
    if ssh_dir and find(ssh_dir) and not (ssh_dir / FORMAT_FILE).exists():
        raise HvdctrError(
            f"the keys in {ssh_dir} were not made by hvdctr", "replace them yourself, or use a new folder"
        )
    return _write_new(ssh_dir, replacing=True)


def for_login(ssh_dir: Path | None, identity_file: Path | None) -> Keys:
    """The keys for logging in to workers that are up."""
    found = find(ssh_dir)
    if identity_file:
        identity = KeyPair.read(identity_file)
        found = Keys(identity, identity.public, found.host if found else None, chosen=True)
    if found is None or found.identity is None:
        raise HvdctrError(
            f"no --image is named, and {ssh_dir or default_folder()} has no private key for workers that are up",
            "name an --image; or launch from the machine that started the workers, or give their key with -i",
        )
    if found.host is None and ssh_dir and (ours := find(None)):
        return replace(found, host=ours.host)
    return found


def _write_new(ssh_dir: Path | None, replacing: bool) -> Keys:
    folder = ssh_dir or default_folder()
    for home in (Path.home(), Path(pwd.getpwuid(os.getuid()).pw_dir)):
        if folder.resolve().is_relative_to((home / ".ssh").resolve()):
            raise HvdctrError("hvdctr never writes to your own ~/.ssh", "give --ssh-dir a folder of its own")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder / ".lock"):  # hosts that share the folder may all be here at once
        if replacing and find(ssh_dir):
            put_aside(folder)
        if find(ssh_dir) is None:
            identity = KeyPair.generate()
            host = KeyPair.read(folder / HOST_KEY) if (folder / HOST_KEY).exists() else KeyPair.generate()
            files = {FORMAT_FILE: FORMAT + "\n", HOST_KEY: host.private, f"{HOST_KEY}.pub": host.public}
            # Last come the files by which `find` knows that there are keys.
            write_private(folder, files | {f"{IDENTITY}.pub": identity.public, IDENTITY: identity.private})
            write_private(folder, {AUTHORIZED: identity.public})
    made = find(ssh_dir)
    assert made
    return made


def _stored_public(private: str, path: Path) -> str | None:
    """The .pub file that hvdctr wrote beside a private key, if it belongs to that key and no passphrase is needed."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        public, content = Path(f"{path}.pub").read_text(), base64.b64decode(private.split("-----")[2])
        if public.endswith(_COMMENT) and content.startswith(_UNENCRYPTED):
            return public if base64.b64decode(public.split()[1]) in content else None
    return None


def _derived_public(private: str, path: Path) -> str:
    """Ask ssh-keygen, through subprocess: every launch with -i waits for this, and sh is slow to load."""
    with tempfile.NamedTemporaryFile(buffering=0) as copy:  # it refuses a key that others may read
        copy.write(private.encode())
        argv = ["ssh-keygen", "-y", "-P", "", "-f", copy.name]
        try:
            done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        except FileNotFoundError:
            raise HvdctrError(f"reading the key {path} needs ssh-keygen", "apt install openssh-client") from None
    if done.returncode == 0:
        return " ".join(done.stdout.split()[:2]) + _COMMENT
    if "passphrase" in done.stderr or "ENCRYPTED" in private:
        raise HvdctrError(
            f"the key {path} has a passphrase, which mpirun cannot type",
            "use a key made for this: leave out -i and --ssh-dir, or run `hvdctr keys init --ssh-dir NEW_FOLDER`",
        )
    raise HvdctrError(f"{path} is not a private ssh key", "name the private key, not the .pub file")
