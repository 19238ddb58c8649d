"""Files for `headrace batch`, and checks of its results."""

import json
import os
import subprocess
import sys

import pytest

from headrace.cli import main
from tests.e2e.serving import SOURCES, eventually

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"


def line(id, url=COMPLETIONS, **body):
    body = body or {"prompt": f"about {id}", "max_tokens": 8}
    fields = {"custom_id": id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


class Files:
    def __init__(self, folder, target):
        self.source, self.out, self.target = folder / "in.jsonl", folder / "out.jsonl", target

    @property
    def command(self):
        return ["batch", str(self.source), str(self.out), "--target", self.target]

    def write(self, lines):
        self.source.write_text("".join(each + "\n" for each in lines))

    def run(self, lines=None):
        if lines is not None:
            self.write(lines)
        return main(self.command)

    def start(self):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, SOURCES))}
        command = [sys.executable, "-m", "headrace.cli", *self.command]
        return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)

    def wait_for(self, count):
        eventually(lambda: self.out.exists() and self.out.read_bytes().count(b"\n") >= count)

    @property
    def results(self):
        return [*map(json.loads, self.out.read_text().splitlines())]

    def check_answers(self, ids):
        """Each id is there once, with the answer to its own prompt."""
        results = self.results
        assert sorted(each["custom_id"] for each in results) == sorted(ids)
        for each in results:
            assert each["error"] is None
            text = each["response"]["body"]["choices"][0]["text"]
            assert text.startswith(f"about {each['custom_id']}")

    def check_against_http(self, server, bodies):
        """Runs a line for each URL and body."""
        assert self.run(line(str(at), url, **body) for at, (url, body) in enumerate(bodies)) == 0
        results = {int(each["custom_id"]): each["response"] for each in self.results}
        for index, (url, body) in enumerate(bodies):
            status, text = server.post(url, body)
            theirs = json.loads(text, parse_float=lambda each: pytest.approx(float(each), abs=1e-3))
            ours = results[index]
            assert (ours["status_code"], steady(ours["body"])) == (status, steady(theirs)), body


def steady(value):
    """Less what differs from call to call."""
    if isinstance(value, dict):
        varying = ("id", "created", "created_at", "cached_tokens")
        return {key: key in varying or steady(each) for key, each in value.items()}
    return [*map(steady, value)] if isinstance(value, list) else value
