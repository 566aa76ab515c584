"""Choosing between the proxy and a direct connection, for each request.

httpx has rules of its own for NO_PROXY, but they miss the ranges and wildcards that sites write for Docker and curl.
"""

import contextlib
import ipaddress
import os
import ssl
import threading

import httpcore
import httpx

from hvdctr.core.errors import HvdctrError

# httpx has no setting for this, and at its own 64 KiB a fast download spends more time in Python than in the kernel.
httpcore.HTTP11Connection.READ_NUM_BYTES = 1 << 20


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper()) or "").strip()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_for(url: httpx.URL) -> str | None:
    proxy = _variable(f"{url.scheme}_proxy") or _variable("all_proxy")
    exemptions = _variable("no_proxy").lower().replace(",", " ").split()
    if not proxy or is_loopback(url.host) or any(_exempts(entry, url) for entry in exemptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, url: httpx.URL) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.removesuffix(f":{url.port or (443 if url.scheme == 'https' else 80)}").lstrip("*.").strip("[]")
    return entry == "*" or url.host == domain or url.host.endswith(f".{domain}")


class Transport(httpx.BaseTransport):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        self._routes: dict[str | None, httpx.HTTPTransport] = {}
        self._lock = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy = proxy_for(request.url)
        with self._lock:
            if proxy not in self._routes:
                try:
                    self._routes[proxy] = httpx.HTTPTransport(verify=self._context, proxy=proxy)
                except (ImportError, ValueError, httpx.InvalidURL):  # their words may hold the proxy's password
                    raise HvdctrError("the proxy's address cannot be used", "write it as http://HOST:PORT") from None
        return self._routes[proxy].handle_request(request)

    def close(self) -> None:
        for route in self._routes.values():
            route.close()
