"""Pulling from a registry, as the OCI distribution specification describes it."""

import base64
import contextlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property

import httpx

from hvdctr.core.errors import HvdctrError
from hvdctr.images.source import CHUNK, Source
from hvdctr.images.sources import credentials, manifests, proxies, transfer
from hvdctr.images.sources.manifests import Descriptor, Platform
from hvdctr.images.sources.reference import NGC, RegistryImage
from hvdctr.images.sources.transfer import Transient


@contextlib.contextmanager
def opened(image: RegistryImage, platform: Platform | None, plain_http: bool) -> Iterator[Source]:
    try:
        url = httpx.URL(f"{'http' if plain_http else 'https'}://{image.registry}/v2/{image.repository}/")
    except httpx.InvalidURL:
        raise HvdctrError(f"{image.registry} is not a registry's address", "check its spelling") from None
    with transfer.new_client(image.registry) as client:
        repository = _Repository(image, client, url)
        try:
            raw = repository.manifest(image.version, image.digest)
        except transfer.NotTls:
            if not proxies.is_loopback(url.host):
                raise
            repository = _Repository(image, client, url.copy_with(scheme="http"))  # as Docker does, on loopback
            raw = repository.manifest(image.version, image.digest)
        yield manifests.resolve(
            str(image), raw, lambda each: iter([repository.manifest(each.digest, None)]), repository.blob, platform
        )


class _Repository:
    def __init__(self, image: RegistryImage, client: httpx.Client, url: httpx.URL) -> None:
        self._image, self._client, self._url = image, client, url
        self._authorization: str | None = None
        self._logging_in = threading.Lock()

    @cached_property
    def _login(self) -> credentials.Login | None:
        return credentials.find(self._image)

    def manifest(self, version: str, digest: str | None) -> bytes:
        retries = transfer.Retries()
        while True:
            try:
                response = self._get(f"manifests/{version}", {"Accept": ", ".join(manifests.MEDIA_TYPES)})
                if response.status_code != 200:
                    raise self._refusal(response, str(self._image))
                # A schema 1 manifest's digest leaves out its signature. It is refused later, with the true reason.
                signed = "prettyjws" in response.headers.get("Content-Type", "")
                stated = "" if signed else response.headers.get("Docker-Content-Digest", "")
                body = transfer.body(response, decoded=True)
                return manifests.whole(body, f"the manifest of {self._image}", digest or manifests.if_digest(stated))
            except Transient as failure:
                retries.pause(failure)

    def blob(self, blob: Descriptor) -> Iterator[bytes]:
        """The blob's bytes. A transfer that breaks goes on from where it was."""
        received = 0
        pieces: list[bytes] = []
        retries = transfer.Retries()
        while True:
            try:
                for piece in self._blob_from(blob, received):
                    before, received = received, received + len(piece)
                    retries.failures = 0
                    if received > blob.size:
                        raise HvdctrError(f"the registry sends more than the {blob.size:,} bytes that it listed")
                    pieces.append(piece)
                    if before // CHUNK != received // CHUNK:  # later stages are faster with few, large pieces
                        yield b"".join(pieces)
                        pieces.clear()
                if received < blob.size:
                    raise Transient(f"{self._image.registry} sent only {received:,} of {blob.size:,} bytes")
            except Transient as failure:
                if received < blob.size or not blob.size:
                    retries.pause(failure)
                    continue
            yield b"".join(pieces)
            return

    def _blob_from(self, blob: Descriptor, start: int) -> Iterator[bytes]:
        headers = {"Range": f"bytes={start}-"} if start else {}
        response = self._get(f"blobs/{blob.digest}", headers)
        for url in blob.urls or []:  # a non-distributable layer is kept elsewhere
            if response.status_code == 404 and re.match(r"https?://", url):
                response.close()
                with contextlib.suppress(httpx.InvalidURL):
                    response = transfer.send(self._client, httpx.URL(url), headers)
        if response.status_code == 416:
            response.close()
            raise HvdctrError(f"the registry holds fewer than the {blob.size:,} bytes that it listed", manifests.REMAKE)
        if response.status_code not in (200, 206):
            raise self._refusal(response, f"the blob {blob.digest}")
        resumed = re.match(r"bytes (\d{1,20})-", response.headers.get("Content-Range", ""))
        skip = start - (int(resumed[1]) if resumed and response.status_code == 206 else 0)
        with contextlib.closing(response):
            if skip < 0:
                raise Transient(f"{self._image.registry} resumed at the wrong place")
            for piece in transfer.body(response):
                if skip < len(piece):
                    yield piece[skip:]
                skip = max(skip - len(piece), 0)

    def _get(self, path: str, headers: Mapping[str, str]) -> httpx.Response:
        """A request that logs in when it is asked to: at first, and again whenever the token has expired."""
        url, authorization = self._url.join(path), self._authorization
        response = transfer.send(self._client, url, headers, authorization)
        if authorization and response.status_code == 401 and transfer.same_origin(response.url, url):
            # nvcr.io answers an expired token with another login server than its own, so start again without one:
            # https://github.com/NVIDIA/nvidia-container-toolkit/issues/1945
            response.close()
            response = transfer.send(self._client, url, headers)
        if response.status_code == 401 and transfer.same_origin(response.url, url):
            response.close()
            with self._logging_in:  # so that a credential helper is run once, and not by every layer's thread
                authorization = self._authorize(response, self._login)
            response = transfer.send(self._client, url, headers, authorization)
            self._authorization = authorization
        if response.status_code == 401 and not transfer.same_origin(response.url, url):
            response.close()  # a front that redirects to another registry, which is not shown the user's login
            response = transfer.send(self._client, response.url, headers, self._authorize(response, None))
        if response.status_code in (401, 403) and not transfer.same_origin(response.url, url):
            response.close()
            raise Transient(f"{response.url.host} turned down the link that {self._image.registry} gave")
        return response

    def _authorize(self, refusal: httpx.Response, login: credentials.Login | None) -> str | None:
        """The Authorization header that answers a refusal's challenge."""
        challenge = refusal.headers.get("WWW-Authenticate", "")
        basic = "Basic " + base64.b64encode(f"{login.user}:{login.secret}".encode()).decode() if login else None
        if not re.search(r"\bbearer\s", challenge, re.IGNORECASE):
            return basic
        terms = {k.lower(): a or b for k, a, b in re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]+))', challenge)}
        try:
            realm = httpx.URL(terms.get("realm", ""))
        except httpx.InvalidURL:
            realm = httpx.URL()
        if realm.scheme not in ("https", self._url.scheme):
            raise HvdctrError(f"{self._image.registry} names no login server, or one without TLS", transfer.TELL_ADMIN)
        query = {"scope": terms.get("scope") or f"repository:{self._image.repository}:pull"}
        query |= {"service": terms["service"]} if "service" in terms else {}
        if login and login.user == credentials.IDENTITY_TOKEN_USER:
            form = query | {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "hvdctr"}
            response = transfer.send(self._client, realm, {}, form=form)
        else:
            response = transfer.send(self._client, realm.copy_merge_params(query), {}, basic)
        if response.status_code != 200:
            response.close()
            raise self._denied()
        try:
            answer = json.loads(manifests.whole(transfer.body(response, decoded=True), "the login server's answer"))
            token = answer.get("token") or answer["access_token"]
            if re.fullmatch(r"[!-~]+", token):
                return f"Bearer {token}"
        except (ValueError, KeyError, AttributeError, TypeError):
            pass
        raise HvdctrError(f"{realm.host} gave no token", "check that the address is a registry's")

    def _denied(self, reason: str = "") -> HvdctrError:
        image = self._image
        if self._login:
            fact = f"{image.registry} refused {image.repository} to the login from {self._login.origin}"
            fix = "check the image's name, and that the login is current and may read it"
        else:
            how = "set NGC_API_KEY" if image.registry == NGC else f"run `docker login {image.registry}`"
            fact = f"{image.registry} has no public image {image.repository}, and no login for it was found"
            fix = f"check the image's name; if it is private, {how}"
        return HvdctrError(fact, fix, detail=reason)

    def _refusal(self, response: httpx.Response, what: str) -> HvdctrError:
        said = b""
        with contextlib.suppress(Transient), contextlib.closing(response):
            said = next(transfer.body(response, decoded=True), b"")
        reason = _reason(said)
        if response.status_code in (401, 403):
            return self._denied(reason)
        if response.status_code == 404:
            return HvdctrError(f"{self._image.registry} does not have {what}", "check the name and the tag")
        return HvdctrError(
            f"{self._image.registry} answered {response.status_code} {response.reason_phrase} for {what}",
            "mend what the registry names, and try again" if reason else "check that the address is a registry's",
            detail=reason or _printable(said.decode(errors="replace")),
        )


def _reason(body: bytes) -> str:
    """A registry's own words, if a refusal's body is in the specification's form."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return _printable("; ".join(each.get("message") or each["code"] for each in json.loads(body)["errors"]))
    return ""


def _printable(text: str) -> str:
    return re.sub(r"[^ -~]+", " ", text[:300])
