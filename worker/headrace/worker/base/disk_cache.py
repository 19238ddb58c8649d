"""Where compiled kernels and tuning results are kept between starts."""

import os
import tempfile
from pathlib import Path

from headrace.wire.errors import StartupError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace"


def write_atomically(path: Path, content: bytes) -> None:
    """Another process sees all of the file or none of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        os.chmod(file.name, 0o644)
        os.replace(file.name, path)
    except OSError as error:
        raise StartupError(
            f"cannot write {path}: {error.strerror}; point XDG_CACHE_HOME at a writable folder"
        ) from error
