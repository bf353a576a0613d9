"""Real servers on loopback, and clients for them."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import cached_property
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from doppler_engine.config.load import load
from doppler_engine.server.serve import Listening
from doppler_engine.tasks.registry import TASKS
from tests.support import tiny

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DOPPLER = [sys.executable, "-c", "import sys; from doppler_engine.cli.main import main; sys.exit(main())"]


class Client:
    def __init__(self, url):
        self.url = url.removesuffix("/v1")
        self.address = urlsplit(url).hostname, urlsplit(url).port

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def send(self, method, path, body=None, headers=()):
        """The status and the text of the reply. A body that is a mapping goes as JSON."""
        with closing(http.client.HTTPConnection(*self.address, timeout=600)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def post(self, path, body=None, headers=()):
        status, text = self.send("POST", path, body, headers)
        return status, json.loads(text)

    def complete(self, **body):
        status, reply = self.post(COMPLETIONS, body)
        assert status == 200, reply
        return reply

    def begin(self, path, body, unsent=0):
        """A socket on which the request has gone out, but for its last `unsent` bytes."""
        content = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        connection = socket.create_connection(self.address, timeout=600)
        connection.sendall(head + content[: len(content) - unsent])
        return connection

    def metrics(self):
        """By name without the prefix, or by that and the values of its labels."""
        families = text_string_to_metric_families(self.send("GET", "/metrics")[1])
        samples = ((each.name.removeprefix("doppler_"), each) for family in families for each in family.samples)
        return {(name, *each.labels.values()) if each.labels else name: each.value for name, each in samples}

    def wait_for(self, seconds=30, **wanted):
        """Until those metrics have those values. Returns all."""
        deadline = time.monotonic() + seconds
        while not wanted.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, {name: found[name] for name in wanted}
            time.sleep(0.02)
        return found

    def wait_until_idle(self):
        return self.wait_for(queued_requests=0, running_samples=0, waiting_samples=0, pages_in_use=0)


def read_reply(connection):
    """The status and text of the reply to `Client.begin`."""
    with closing(connection), closing(http.client.HTTPResponse(connection)) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


def events(text):
    assert text.endswith("\n\n")
    return [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]


def tiny_overrides(folder, *changes):
    return [*tiny.overrides(folder), "backend.threads=1", "sampling.max_tokens=12", *changes]


@contextmanager
def serving(overrides, file=None):
    """On a thread of this process."""
    listening = Listening(load(TASKS, file, ["server.port=0", *overrides], serving=True))
    thread = threading.Thread(target=listening.run, args=(lambda url: None,))
    thread.start()
    client = Client(listening.url)
    client.stop = listening.stop
    try:
        yield client
    finally:
        listening.stop()
        thread.join()


@contextmanager
def serving_apart(arguments, **options):
    """`doppler serve` in a process of its own, which is the client's `process`."""
    command = [*DOPPLER, "serve", *arguments, "server.port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the server did not start"
            client = Client(url)
            client.process = process
            yield client
        finally:
            process.terminate()
