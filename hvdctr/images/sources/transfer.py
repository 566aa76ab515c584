"""HTTP for registries: trust, redirects, and trying again."""

import contextlib
import email.utils
import os
import random
import ssl
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx

from hvdctr import __version__
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.sources import proxies
from hvdctr.images.sources.credentials import docker_folder

ATTEMPTS = 6  # in a row that receive nothing
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 120
TIMEOUT = httpx.Timeout(30, connect=10)
TELL_ADMIN = "tell the registry's administrator"
_MOST_REDIRECTS = 10
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR itself


class Transient(Exception):
    """A failure that may be gone on the next try."""

    def __init__(self, fact: str, pause: float | None = None) -> None:
        super().__init__(fact)
        self.pause = pause


class NotTls(HvdctrError):
    """The server answered a TLS greeting in plain HTTP."""


def new_client(registry: str) -> httpx.Client:
    headers = {"User-Agent": f"hvdctr/{__version__}", "Accept-Encoding": "identity"}
    transport = proxies.Transport(_trust(registry))
    return httpx.Client(transport=transport, timeout=TIMEOUT, headers=headers, trust_env=False)


def _trust(registry: str) -> ssl.SSLContext:
    """The system's CAs, and those that are kept for this registry."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would reject home-made CAs that Docker accepts
    folders = [base / "certs.d" / registry for base in (Path("/etc/docker"), docker_folder())]
    readable = [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]
    bundles = {Path(os.environ[name]) for name in _CA_VARIABLES if os.environ.get(name)}
    bundles.discard(Path(ssl.get_default_verify_paths().cafile or ""))
    for path in [*bundles, *(each for folder in readable for each in sorted(folder.iterdir()))]:
        try:
            if path in bundles or path.suffix == ".crt":
                context.load_verify_locations(path)
            elif path.suffix == ".cert" and os.access(path.with_suffix(".key"), os.R_OK):
                context.load_cert_chain(path, path.with_suffix(".key"))
        except OSError as error:
            raise HvdctrError(f"cannot use the certificate {path}: {error.strerror}", "it must be a PEM file") from None
    return context


def same_origin(one: httpx.URL, other: httpx.URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def send(
    client: httpx.Client,
    url: httpx.URL,
    headers: Mapping[str, str],
    authorization: str | None = None,
    form: Mapping[str, str] | None = None,
) -> httpx.Response:
    """One request, with its body unread. The authorization and the form go to the first origin and no other."""
    first = url
    for _ in range(_MOST_REDIRECTS):
        if not 0 < (url.port or 1) < 65536 or "%" in url.host:
            raise HvdctrError(f"{_place(first)} sends us to an impossible address", TELL_ADMIN)
        trusted = same_origin(url, first)
        secret = {"Authorization": authorization} if authorization and trusted else {}
        method, data = ("POST", form) if form and trusted else ("GET", None)
        request = client.build_request(method, url, headers={**headers, **secret}, data=data)
        try:
            response = client.send(request, stream=True)
        except httpx.TransportError as error:
            raise _explained(error, url) from None
        if response.has_redirect_location and response.next_request:
            response.close()
            url = response.next_request.url
        elif response.status_code in _TRANSIENT_STATUSES:
            _refuse_if_over_the_pull_limit(response)
            raise Transient(f"{_place(url)} answered {response.status_code} {response.reason_phrase}", _pause(response))
        else:
            return response
    raise HvdctrError(f"{_place(first)} redirects without end", TELL_ADMIN)


def _refuse_if_over_the_pull_limit(response: httpx.Response) -> None:
    """Docker Hub counts pulls over hours, so trying again is of no use. This closes the response."""
    with contextlib.closing(response), contextlib.suppress(httpx.HTTPError):
        said = next(response.iter_bytes(4096), b"") if response.status_code == 429 else b""
        if b"pull rate limit" in said:
            fact = f"{_place(response.url)} refuses more pulls for now: the limit of your address or account is reached"
            raise HvdctrError(
                fact, "log in with `docker login`, which raises the limit, or take the image from a mirror"
            )


def body(response: httpx.Response, decoded: bool = False) -> Iterator[bytes]:
    try:
        yield from response.iter_bytes() if decoded else response.iter_raw()
    except (httpx.TransportError, httpx.DecodingError) as error:
        raise Transient(f"the transfer from {_place(response.url)} broke off: {_said(error)}") from None
    finally:
        response.close()


class Retries:
    """Counts transient failures, and pauses after each for twice as long as before."""

    def __init__(self) -> None:
        self.failures = 0

    def pause(self, failure: Transient) -> None:
        self.failures += 1
        pause = failure.pause or FIRST_PAUSE_SECONDS * 2 ** (self.failures - 1) * random.uniform(0.75, 1)
        if pause > LONGEST_PAUSE_SECONDS:
            raise HvdctrError(f"{failure}, and asks for a pause of {pause:.0f} s", "log in, or try again then")
        if self.failures >= ATTEMPTS:
            raise HvdctrError(
                f"{failure} ({ATTEMPTS} tries)", "check the address, the network and HTTPS_PROXY, or try again later"
            )
        report.note(f"{failure}; trying again in {pause:.1f} s")
        time.sleep(pause)


def _place(url: httpx.URL) -> str:
    """Only the host: the rest of a redirect's URL may hold a signature."""
    return url.netloc.decode()


def _said(error: httpx.HTTPError) -> str:
    return str(error) or type(error).__name__


def _pause(response: httpx.Response) -> float | None:
    text = response.headers.get("Retry-After", "").strip()
    try:
        if text.isdigit():
            return float(text)
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    except ValueError:
        return None


def _explained(error: httpx.TransportError, url: httpx.URL) -> Exception:
    said, place = _said(error), _place(url)
    if "CERTIFICATE_VERIFY_FAILED" in said:
        return HvdctrError(
            f"the certificate of {place} is not trusted",
            f"put its CA in {docker_folder() / 'certs.d' / place / 'ca.crt'}, or name a bundle in SSL_CERT_FILE",
            detail=said,
        )
    if "WRONG_VERSION_NUMBER" in said or "record layer failure" in said:
        return NotTls(f"{place} does not speak TLS", "if you trust the network in between, pass --plain-http")
    if isinstance(error, httpx.ProxyError):
        return HvdctrError(f"the proxy would not connect to {place}: {said}", "check HTTPS_PROXY and NO_PROXY")
    if isinstance(error, httpx.UnsupportedProtocol) or "Name or service not known" in said:
        return HvdctrError(f"cannot reach {place}: {said}", "check the spelling, and HTTPS_PROXY if you need a proxy")
    return Transient(f"cannot reach {place}: {said}")
