"""A test server on loopback, and HTTP clients for it."""

import json
import zlib
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from threading import Event, Semaphore, Thread
from time import sleep
from typing import NamedTuple

import pytest
from fastapi import FastAPI
from support.inference import BlobEngine, draw_blobs

import multibox
from multibox.images.encode import encode_image
from multibox.serving.access import AccessPolicy
from multibox.serving.app import create_app, create_server
from multibox.serving.connections import Server, create_listener
from multibox.serving.uploads import RequestLimits

DEFAULT_LIMITS = {"max_megabytes": 32, "max_megapixels": 70, "max_requests": 64}
RED_BOX, BLUE_BOX = [20, 10, 60, 50], [100, 40, 180, 90]
PIXELS = draw_blobs((200, 100), RED_BOX) | draw_blobs((200, 100), BLUE_BOX, label=2)
IMAGE = encode_image(PIXELS, ".png")
FILE_PART = ('file"; filename="a.png"', IMAGE)
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=edge"}


class RunningServer(NamedTuple):
    app: FastAPI
    server: Server
    port: int


@contextmanager
def run_server(engine=None, access=None, backend=None, defaults=None, **limits):
    """Run a server on a free loopback port, in a thread."""
    detector = multibox.Detector(engine or BlobEngine())
    limits = RequestLimits(**DEFAULT_LIMITS | limits)
    app = create_app(detector, defaults or {}, limits, access or AccessPolicy(), backend)
    with create_listener("127.0.0.1", 0) as listener:
        server, port = create_server(app), listener.getsockname()[1]
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield RunningServer(app, server, port)
        finally:
            server.should_exit = True
            thread.join(10)


class Gate:
    """Wraps functions so that each call blocks until `opened` is set."""

    def __init__(self):
        self.opened, self.calls, self._entered = Event(), [], Semaphore(0)

    def wrap(self, function):
        def call_when_opened(*args):
            self.calls.append(args)
            self._entered.release()
            assert self.opened.wait(30)
            return function(*args)

        return call_when_opened

    def wait_for_calls(self, count):
        assert all(self._entered.acquire(timeout=30) for _ in range(count))


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        sleep(0.01)
    pytest.fail("The condition is still false after 30 seconds.")


def connect(port):
    return closing(HTTPConnection("127.0.0.1", port, timeout=30))


def send_raw_request(port, target="/predict", body=None, headers=None, method=None):
    """Return the response's status, headers and body."""
    with connect(port) as connection:
        method = method or ("GET" if body is None else "POST")
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def send_request(port, target="/predict", body=None, headers=None):
    status, _, content = send_raw_request(port, target, body, headers)
    return status, json.loads(content)


def read_response(connection):
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def begin_upload(connection, length, start=b""):
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", length)
    connection.endheaders(start)


def make_form(*parts):
    """Build a multipart body from (Content-Disposition suffix, content) pairs."""
    header = '--edge\r\nContent-Disposition: form-data; name="{}\r\n\r\n'
    fields = [
        header.format(disposition).encode() + content + b"\r\n" for disposition, content in parts
    ]
    return b"".join(fields) + b"--edge--\r\n"


def make_png_with_size(width, height):
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + IMAGE[24:29]
    return IMAGE[:12] + header + zlib.crc32(header).to_bytes(4) + IMAGE[33:]
