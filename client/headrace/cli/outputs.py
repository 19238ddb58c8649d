"""Checks the output files before a long run, so that no run is lost to a mistyped name."""

import os
from importlib.util import find_spec
from pathlib import Path

from headrace.cli.parser import CommandError, UsageError


def check_outputs(data: Path | None, plot: Path | None) -> None:
    for file in filter(None, (data, plot)):
        if file.is_dir() or not file.parent.is_dir():
            raise UsageError(f"cannot write {file}: name a file in a folder that exists")
        if not os.access(file if file.exists() else file.parent, os.W_OK):
            raise UsageError(f"cannot write {file}: permission denied")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot needs a name that ends in .png, .svg or .pdf: {plot}")
    if plot and not find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib: install 'headrace[plot]'")
