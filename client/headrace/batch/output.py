"""OUT: one run at a time appends whole lines to it."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from headrace.batch.lines import RESULT_START, UNREADABLE, VERSION, BatchError, Stored, WrongFile

_BOM = b"\xef\xbb\xbf"


class Output:
    """It is left as it was until `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_file():
            raise WrongFile(f"{path} is not a plain file, which a run needs in order to resume")
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise WrongFile(f"cannot write {path}: {error.strerror}") from None
        try:
            # The kernel lets go of this however the process ends.
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise BatchError(f"another run is writing {path}") from None
            raise BatchError(f"cannot lock {path}: {error.strerror}") from None
        self._size = 0  # of the lines that are whole
        self._lacks_newline = False

    def stored(self) -> Iterator[tuple[int, str, Stored]]:
        """The results of earlier runs, each with its line's number and its key."""
        with open(self._fd, "rb", closefd=False) as file:
            for number, data in enumerate(file, 1):
                if text := data.removeprefix(_BOM).strip():
                    try:
                        result = msgspec.json.decode(text, type=Stored)
                    except UNREADABLE:
                        if _was_cut(data):
                            return
                        raise self._foreign(number) from None
                    yield number, self._key(number, result), result
                self._size += len(data)
                self._lacks_newline = not data.endswith(b"\n")

    def begin(self) -> None:
        """Drops what a kill has left of a line. Call it after reading all that is `stored`."""
        with self._writing():
            if os.fstat(self._fd).st_size > self._size:
                os.ftruncate(self._fd, self._size)
        if self._lacks_newline:
            self.append(b"\n")

    def append(self, data: bytes) -> None:
        with self._writing():
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        self._size += len(data)

    def finish(self) -> None:
        with self._writing():
            os.fsync(self._fd)
            if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._fd))):
                raise BatchError(f"{self.path} was moved or replaced during the run; run it again")

    def close(self) -> None:
        os.close(self._fd)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise BatchError(f"cannot write {self.path}: {error.strerror}") from None

    def _key(self, number: int, result: Stored) -> str:
        if not (found := result.version_and_key):
            raise self._foreign(number)
        version, key = found
        if version != VERSION:
            raise WrongFile(
                f"{self.path} has results of version {version}, and this Headrace resumes only "
                f"version {VERSION}"
            )
        return key

    def _foreign(self, number: int) -> WrongFile:
        return WrongFile(
            f"{self.path}, line {number}, is not a result of `headrace batch`; name another OUT, "
            "or remove that line"
        )


def _was_cut(data: bytes) -> bool:
    """After a power cut, a file may end in zeros where its last writes should be."""
    start = data.partition(b"\0")[0][: len(RESULT_START)]
    return not data.endswith(b"\n") and RESULT_START.startswith(start)
