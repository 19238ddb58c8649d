"""A child process lives no longer than the server that started it."""

import os
import subprocess
import sys
from pathlib import Path

from msgspec import json

from headrace.wire.channel import ChannelEnd
from headrace.wire.child import Launch
from headrace.wire.settings import EngineSettings

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2] / "proto")}
CHILD = """
import sys
from headrace.wire.child import become_child
print(become_child().checkpoint, flush=True)
sys.stdin.read()
"""
PARENT = """
import os, subprocess, sys
launch = sys.argv[2].replace('"parent_pid":0', f'"parent_pid":{os.getpid()}')
subprocess.run([sys.executable, "-c", sys.argv[1], launch])
"""
LAUNCH = json.encode(
    Launch(
        parent_pid=0, settings=EngineSettings(), checkpoint="here", channels=[ChannelEnd(3, 4, 5)]
    )
).decode()


def test_a_child_dies_with_a_killed_parent() -> None:
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, CHILD, LAUNCH],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=ENVIRONMENT,
    ) as parent:
        assert parent.stdout
        assert parent.stdout.readline() == b"here\n"
        parent.kill()
        # The child holds this pipe too, so it ends only when the child has.
        assert parent.stdout.read() == b""


def test_a_child_whose_parent_is_already_gone_does_not_start() -> None:
    child = subprocess.run(
        [sys.executable, "-c", CHILD, LAUNCH], input=b"", capture_output=True, env=ENVIRONMENT
    )
    assert (child.returncode, child.stdout) == (1, b"")
    assert child.stderr == b"the server ended before its child had started\n"
