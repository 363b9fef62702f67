"""Object stores for tests: moto's S3 server and a mock of GCS, behind a proxy that misbehaves.

They start only inside a network namespace that has nothing but loopback. Put the tests in a file
that pytest doesn't collect, and have an ordinary test call `run_with_store` on it, which provides
the fixture `store`.
"""

import http.client
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from bench import loopback
from tests.support import eventually, run_cases

KEY, SECRET = "AKIAFEEDLINETESTKEY", "hush/hush+0123456789"
SCHEMES = ["s3", "http", "gs"]
_MOTO_PORT = 5555  # Nothing else is in the namespace.
_buckets = (f"bucket{number}" for number in itertools.count())


def run_with_store(path, **options):
    run_cases(path, "-p", __name__, **options)


class Proxy(ThreadingHTTPServer):
    """Each reply waits `delay` seconds, and takes its fate from the iterator `faults`.

    A fate is None, an HTTP status, "drop" (no reply), "cut" (the connection ends in mid-body),
    "short" (half a body that claims to be whole), "stall" (no reply, on an open connection)
    or "whole" (the range is ignored).
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.objects = threading.Lock(), {}
        self.reset()

    def reset(self):
        self.delay, self.faults = 0, iter(())
        self.requests = []  # (path, headers, the client's port)
        self.bytes = 0  # of objects' data

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy = self.server
        with proxy.lock:
            fate = next(proxy.faults, None)
            proxy.requests.append((self.path, self.headers, self.client_address[1]))
        time.sleep(proxy.delay)
        if fate == "stall":
            self.rfile.read()  # until the client gives up
        if fate in ("drop", "stall"):
            return self._hang_up()
        if fate == "whole":
            del self.headers["Range"]
        if isinstance(fate, int):  # Real servers quote the request, too.
            status, headers, body = fate, {}, f"{self.path} {self.headers}".encode()
        else:
            status, headers, body = self._gcs() if "/storage/v1/" in self.path else self._s3()
        sent = body[: len(body) // 2] if fate == "cut" or (fate, status) == ("short", 206) else body
        self.send_response_only(status)
        if self.command != "HEAD" or not headers:
            headers["content-length"] = len(body if fate == "cut" else sent)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with proxy.lock:
            proxy.bytes += len(sent) if status == 206 else 0
        if self.command != "HEAD":
            self.wfile.write(sent)
        return self._hang_up() if fate == "cut" else None

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # A forked worker may have a copy.

    def _s3(self):
        moto = http.client.HTTPConnection("127.0.0.1", _MOTO_PORT)
        headers = {n: v for n, v in self.headers.items() if not v.startswith(("Basic", "Bearer"))}
        moto.request(self.command, self.path, headers=headers)
        reply = moto.getresponse()
        headers = {name.lower(): value for name, value in reply.getheaders()}
        headers.pop("connection", None)
        answer = reply.status, headers, reply.read()
        moto.close()
        return answer

    def _gcs(self):
        """As much of the JSON API as reading needs."""
        url, objects = urlsplit(self.path), self.server.objects
        query = dict(parse_qsl(url.query))
        bucket, *rest = url.path.partition("/storage/v1/b/")[2].split("/", 2)
        key = unquote("".join(rest[1:]))

        def described(name):
            data = objects[bucket, name]
            return {"name": name, "size": str(len(data)), "generation": str(zlib.crc32(data) + 1)}

        if not key:
            prefix, cut = query.get("prefix", ""), query.get("delimiter")
            names = sorted(n for b, n in objects if b == bucket and n.startswith(prefix))
            deeper = [name for name in names if cut and cut in name[len(prefix) :]]
            folders = sorted({name[: name.index(cut, len(prefix)) + 1] for name in deeper})
            items = [described(name) for name in names if name not in deeper]
            listing = {"kind": "storage#objects", "items": items, "prefixes": folders}
            return 200, {}, json.dumps(listing).encode()
        if (bucket, key) not in objects:
            return 404, {}, b""
        if query.get("alt") != "media":
            return 200, {}, json.dumps(described(key)).encode()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers = {"x-goog-generation": described(key)["generation"]}
        return 206, headers, objects[bucket, key][first : last + 1]


class Store:
    """One bucket, which all of `SCHEMES` reach through `proxy`."""

    def __init__(self, proxy, s3):
        self.proxy, self._s3, self.bucket = proxy, s3, next(_buckets)
        s3.create_bucket(Bucket=self.bucket)

    def put(self, key, data):
        self._s3.put_object(Bucket=self.bucket, Key=key, Body=data, ACL="public-read")
        self.proxy.objects[self.bucket, key] = data

    def put_folder(self, folder, prefix=""):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(prefix + path.relative_to(folder).as_posix(), path.read_bytes())

    def url(self, key="", scheme="s3"):
        if scheme == "http":
            return f"{self.proxy.endpoint}/{self.bucket}/{quote(key, safe='/{},*=')}"
        return f"{scheme}://{self.bucket}/{key}"

    def presigned(self, key):
        url = self._s3.generate_presigned_url("get_object", {"Bucket": self.bucket, "Key": key})
        return url.replace(self._s3.meta.endpoint_url, self.proxy.endpoint)

    def options(self, scheme="s3"):
        """The `storage_options`. All but those for gs:// hold `SECRET`."""
        return {
            "s3": {"endpoint_url": self.proxy.endpoint, "key": KEY, "secret": SECRET},
            "gs": {"endpoint_url": self.proxy.endpoint, "token": "anon", "project": "test"},
            "http": {"headers": {"Authorization": f"Bearer {SECRET}"}},
        }[scheme]


@contextmanager
def _moto():
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", _MOTO_PORT)) == 0

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(_MOTO_PORT)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        assert eventually(lambda: listens() or server.poll() is not None, 120)
        assert server.poll() is None, "moto's server did not start"
        yield f"http://127.0.0.1:{_MOTO_PORT}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def servers():
    import boto3

    loopback.require()
    with _moto() as endpoint, Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        yield proxy, boto3.client("s3", endpoint_url=endpoint, **keys)
        proxy.shutdown()


@pytest.fixture
def store(servers, monkeypatch, tmp_path_factory):
    """An empty bucket. Pauses between attempts are cut short, in forked workers too."""
    monkeypatch.setattr("feedline.datasets._storage.store._FIRST_PAUSE", 0.001)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
    servers[0].reset()
    return Store(*servers)
