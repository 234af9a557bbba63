"""A bucket on a real S3 server, behind a proxy that can make any request go wrong."""

import contextlib
import http.client
import http.server
import itertools
import socket
import threading
import time

import boto3
import botocore.config

from minio import KEY_ID, SECRET

numbers = itertools.count()


def error_body(code, more=""):
    return f"<Error><Code>{code}</Code><Message>Made up.</Message>{more}</Error>".encode()


class Exchange(http.server.BaseHTTPRequestHandler):
    """One request. The server's `respond` is given it, and answers with these methods."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        self.server.seen.append((self.command, self.path, size))
        if len(self.body) < size:
            return self.hang_up()
        return self.server.respond(self)

    do_GET = do_PUT = do_POST = do_DELETE = handle_any

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def forward(self):
        """Has the real server carry it out, and returns the answer without sending it."""
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, self.body, dict(self.headers))
            reply = upstream.getresponse()
            kept = ("etag", "content-range", "x-amz-bucket-region")
            return (
                reply.status,
                reply.read(),
                {k: reply.headers[k] for k in kept if k in reply.headers},
            )

    def answer(self, status, body=b"", headers=None, only=None):
        """With `only`, it sends just that many bytes of the body."""
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:only])

    def relay(self):
        self.answer(*self.forward())

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def date_time_string(self, timestamp=None):
        return super().date_time_string(time.time() + self.server.clock_ahead)


class MockServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def __init__(self, rig, respond, upstream=None, tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.respond, self.upstream, self.seen, self.clock_ahead = respond, upstream, [], 0
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        rig.callback(self.server_close)
        rig.callback(self.shutdown)


class Bucket:
    """From now on the rig's commands reach it, through `proxy`."""

    def __init__(self, rig, minio):
        self.minio, self.name = minio, f"bucket-{next(numbers)}"
        self.client = self.client_of("s3")
        minio.make_bucket(self.name)
        rig.callback(lambda: [self.delete(key) for key in self.names()])
        self.proxy = MockServer(rig, Exchange.relay, minio.port)
        rig.env |= minio.env | {"AWS_ENDPOINT_URL": self.proxy.url}

    def client_of(self, service):
        return boto3.client(
            service,
            self.minio.env["AWS_REGION"],
            endpoint_url=self.minio.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(proxies={}),
        )

    def url(self, name=""):
        return f"s3://{self.name}/{name}"

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [one["Key"] for page in pages for one in page.get("Contents", [])]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, body):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def uploaded(self):
        """Bytes since the last call."""
        seen, self.proxy.seen = self.proxy.seen, []
        return sum(size for _, _, size in seen)
