"""Registries on loopback: Debian's docker-registry, and one of our own that misbehaves on request."""

import base64
import contextlib
import datetime
import http.server
import ipaddress
import json
import re
import socket
import ssl
import subprocess
import threading
import urllib.parse

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.harness.cluster import eventually
from tests.harness.layers import digest

USER, PASSWORD = "tester", "open-sesame-4711"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def certificate(folder, *names):
    """A self-signed certificate for 127.0.0.1 and these names. Returns its file and its key's."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test registry")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    others = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), *map(x509.DNSName, names)]
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    made = made.add_extension(x509.SubjectAlternativeName(others), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(made.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert.pem", folder / "key.pem"


class DockerRegistry:
    """The real thing. With `secure`, it has TLS and wants USER's PASSWORD."""

    def __init__(self, folder, secure=False):
        self.address = f"127.0.0.1:{free_port()}"
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"version": 0.1, "log": {"level": "error", "accesslog": {"disabled": True}}}
        settings |= {
            "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
            "http": {"addr": self.address},
        }
        options = {}
        if secure:
            self.certificate, key = certificate(folder)
            settings["http"]["tls"] = {"certificate": str(self.certificate), "key": str(key)}
            (folder / "htpasswd").write_text(subprocess.check_output(["htpasswd", "-nbB", USER, PASSWORD], text=True))
            settings["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
            options = {"auth": (USER, PASSWORD), "verify": ssl.create_default_context(cafile=self.certificate)}
        (folder / "config.yml").write_text(json.dumps(settings))
        self._process = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stderr=subprocess.DEVNULL)
        url = f"{'https' if secure else 'http'}://{self.address}/v2/"
        self.client = httpx.Client(base_url=url, trust_env=False, timeout=600, **options)
        eventually(self._answers)

    def _answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("").is_success

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self._process.terminate()
        self._process.wait()

    def push_blob(self, repository, name, content):
        """`content` is bytes, or an open file."""
        if self.client.head(f"{repository}/blobs/{name}").is_success:
            return
        place = self.client.post(f"{repository}/blobs/uploads/").raise_for_status().headers["Location"]
        self.client.put(f"{place}&digest={name}", content=content).raise_for_status()

    def push_manifest(self, repository, tag, manifest):
        raw = json.dumps(manifest).encode()
        headers = {"Content-Type": manifest["mediaType"]}
        self.client.put(f"{repository}/manifests/{tag or digest(raw)}", content=raw, headers=headers).raise_for_status()
        return {"mediaType": manifest["mediaType"], "digest": digest(raw), "size": len(raw)}

    def push(self, image, repository, tag=None):
        for name, data in image.blobs.items():
            self.push_blob(repository, name, data)
        return self.push_manifest(repository, tag, image.manifest)


class Exchange(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.__dict__.copy())
        with contextlib.suppress(OSError):
            self.server.answer(self)

    do_POST = do_CONNECT = do_GET

    def reply(self, status, data=b"", cut=None, **headers):
        """With `cut`, the connection is dropped after that many bytes."""
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data[:cut])
        self.close_connection = cut is not None
        return True


class Server(http.server.ThreadingHTTPServer):
    """Answers each request with a function, and remembers them all."""

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.answer, self.seen = answer, []
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def headers_seen(self, name, path=""):
        return [each["headers"].get(name) for each in self.seen if path in each["path"]]


class FakeRegistry(Server):
    """Serves one image under any name. `trick` sees each request first, and returns True if it has answered it."""

    def __init__(self, image, tls=None):
        self.image = image
        self.trick = lambda exchange: False
        self.login = None  # the Authorization header or form that the token server wants, if it wants any
        self.token_uses = None  # for how many requests a token is good; None: no tokens are needed
        self.tokens = {}
        self.realm = None
        super().__init__(self.serve, tls)

    def serve(self, exchange):
        if exchange.path.startswith("/token"):
            return self.issue_token(exchange)
        token = exchange.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.token_uses:
            if not self.tokens.get(token):
                challenge = f'Bearer realm="{self.realm or self.url}/token",service="fake"'
                return exchange.reply(401, WWW_Authenticate=challenge)
            self.tokens[token] -= 1
        return self.trick(exchange) or self.serve_plainly(exchange)

    def issue_token(self, exchange):
        form = urllib.parse.parse_qs(exchange.body.decode())
        if self.login and self.login not in (exchange.headers.get("Authorization"), *form.get("refresh_token", ())):
            return exchange.reply(401)
        token = f"token{len(self.tokens)}"
        self.tokens[token] = self.token_uses
        return exchange.reply(200, json.dumps({"access_token" if form else "token": token}).encode())

    def serve_plainly(self, exchange, cut=None, ranges=True):
        name = exchange.path.rpartition("/")[2].partition("?")[0]
        if "/manifests/" in exchange.path:
            raw = json.dumps(self.image.manifest).encode()
            return exchange.reply(200, raw, cut, Docker_Content_Digest=digest(raw))
        if name not in self.image.blobs:
            return exchange.reply(404)
        data = self.image.blobs[name]
        if ranges and (wanted := re.fullmatch(r"bytes=(\d+)-", exchange.headers.get("Range", ""))):
            start = int(wanted[1])
            return exchange.reply(206, data[start:], cut, Content_Range=f"bytes {start}-{len(data) - 1}/{len(data)}")
        return exchange.reply(200, data, cut)


def basic(user=USER, password=PASSWORD):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def tunnel_to(port):
    """The answer of a proxy that connects every CONNECT to one port on loopback."""

    def answer(exchange):
        def pump(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", port)) as far:
            exchange.reply(200, cut=0)
            threading.Thread(target=pump, args=(far, exchange.connection), daemon=True).start()
            pump(exchange.connection, far)

    return answer
