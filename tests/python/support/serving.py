"""Plain HTTP, for what no client sends: broken requests, and those that stop halfway."""

import contextlib
import http.client
import socket
import time

from benchmarks.serving_client import HOST


def send(port, request):
    connection = socket.create_connection((HOST, port), timeout=60)
    connection.sendall(request)
    return connection


def answer(connection):
    with connection, contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read()


def get(port, path):
    return answer(send(port, f"GET {path} HTTP/1.1\r\nhost: {HOST}\r\n\r\n".encode()))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
