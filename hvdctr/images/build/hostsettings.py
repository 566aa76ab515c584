"""What a build step borrows from the host in order to reach the network: proxies, a package index and CAs."""

import os
import ssl
from pathlib import Path

from hvdctr.images.build.steps import WORK_FOLDER
from hvdctr.remote.common.shell import exports

_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
_PIP = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT")
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def proxies() -> dict[str, str]:
    """In both letter cases, since apt reads only the lower and some programs only the upper."""
    given = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXIES}
    return {spelling: value for name, value in given.items() if value for spelling in (name, name.upper())}


def files(folder: str = WORK_FOLDER) -> dict[str, str]:
    """The files for a step's work folder. A proxy's address may hold a password, so none of this goes to argv."""
    variables = proxies() | {name: os.environ[name] for name in _PIP if os.environ.get(name)}
    variables |= {"APT_CONFIG": f"{folder}/apt.conf", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    # apt's own user cannot read the work folder, and does not exist in a user namespace.
    apt = 'APT::Sandbox::User "root";\nDpkg::Use-Pty "false";\n'
    # As in Debian's own images. A step that is cut short is thrown away, so dpkg need not wait for the disk.
    apt += 'Dpkg::Options:: "--force-unsafe-io";\nAcquire::Languages "none";\n'
    bundle = _ca_bundle()
    if bundle:
        variables |= dict.fromkeys(_BUNDLE_VARIABLES, f"{folder}/ca.pem")
        apt += f'Acquire::https::CaInfo "{folder}/ca.pem";\n'
    return {"host.sh": exports(variables), "apt.conf": apt, "ca.pem": bundle}


def _ca_bundle() -> str:
    named = [*map(os.environ.get, _BUNDLE_VARIABLES), ssl.get_default_verify_paths().cafile, *_SYSTEM_BUNDLES]
    paths = dict.fromkeys(Path(name).resolve() for name in named if name and os.path.isfile(name))
    return "\n".join(os.fsdecode(path.read_bytes()) for path in paths)
