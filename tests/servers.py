"""A real server process on loopback, and the real client of OpenAI."""

import os
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import anthropic
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from ray_cluster import start


@dataclass
class Server:
    process: psutil.Popen
    port: int
    key: str | None

    def client(self, key=None):
        return self._connect(openai, openai.OpenAI, "/v1", key)

    def anthropic(self, key=None):
        return self._connect(anthropic, anthropic.Anthropic, "", key)

    def _connect(self, package, kind, path, key):
        return kind(
            base_url=f"http://127.0.0.1:{self.port}{path}",
            api_key=key or self.key or "unused",
            max_retries=0,
            timeout=120,
            http_client=package.DefaultHttpxClient(trust_env=False),
        )

    def begin(self, path, body=None, headers=None):
        """A request that has been sent, and whose response has not been read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        usual = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connection.request("GET" if body is None else "POST", path, body, usual | (headers or {}))
        return connection

    def ask(self, path, body=None, headers=None):
        connection = self.begin(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode()
        finally:
            connection.close()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[2])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"headlong_{name}", labels))

    def await_metric(self, name, value, **labels):
        deadline = time.monotonic() + 60
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline, (name, self.metric(name, **labels))
            time.sleep(0.01)


@contextmanager
def serving(model, *flags, keys=()):
    environment = os.environ | ({"HEADLONG_API_KEY": ",".join(keys)} if keys else {})
    command = ["serve", model, "--port", 0, "--name", "m", "--threads", 1, *flags]
    with start(*command, env=environment) as process:
        try:
            said = ""
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield Server(process, int(found[1]), next(iter(keys), None))
        finally:
            if process.poll() is None:
                process.terminate()
            process.communicate(timeout=120)


def user(text):
    return [{"role": "user", "content": text}]
