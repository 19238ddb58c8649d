"""The release's commands, flags and variables."""

import os
import subprocess
import sys

import pytest

from headrace.cli import main
from tests.e2e.serving import SOURCES
from tests.promises.released import recorded

COMMANDS, SETTINGS = recorded("commands.json"), recorded("settings.json")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_all_of_its_flags(command, capsys):
    # The last flag keeps it from running, and must be the only complaint.
    assert main([command, *COMMANDS[command], "--stranger"]) == 2
    assert "unrecognized arguments: --stranger (" in capsys.readouterr().err


@pytest.mark.parametrize("given_as", ["flags", "variables"])
@pytest.mark.parametrize("turn", range(max(len(each["values"]) for each in SETTINGS.values())))
def test_serve_takes_every_setting_and_choice(given_as, turn, tmp_path):
    flags, variables = ["./no-such"], {"HEADRACE_MODEL": "./no-such"}
    for flag, setting in SETTINGS.items():
        value = setting["values"][turn % len(setting["values"])]
        variables[setting["variable"]] = str(value)
        if isinstance(value, bool):
            flags.append(flag if value else f"--no-{flag[2:]}")
        else:
            flags.append(f"{flag}={value}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
    env["PYTHONPATH"] = os.pathsep.join(map(str, SOURCES))
    command = [sys.executable, "-m", "headrace.cli", "serve"]
    if given_as == "flags":
        command += flags
    else:
        env |= variables | {"HEADRACE_LOG_LEVEL": "warning"}  # an unknown one is only warned of
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    # It gets as far as opening its files. A setting that it rejected would give status 2.
    assert done.returncode == 1 and "no-such" in done.stderr, done.stderr
    assert "HEADRACE_" not in done.stderr


def test_the_variables_of_the_calling_commands(server, monkeypatch, capsys):
    monkeypatch.setenv("HEADRACE_TARGET", server.target)
    assert main(["generate", "hi", "--max-tokens", "2", "--stats"]) == 0
    assert "2 output tokens" in capsys.readouterr().err
    monkeypatch.setenv("HEADRACE_TOKEN", "not a token")
    assert main(["generate", "hi"]) == 2
    assert "bearer token" in capsys.readouterr().err
