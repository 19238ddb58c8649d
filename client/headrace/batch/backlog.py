"""The lines of IN that OUT does not answer yet.

They are kept in a temporary database, so memory does not grow with IN, IN may be a pipe, and a
change to IN does not reach a run that has begun.
"""

import sqlite3
from collections.abc import Iterator
from io import BufferedReader

from headrace.batch.lines import UNREADABLE, Line, WrongFile, custom_id_of, key_of
from headrace.batch.output import Output
from headrace.wire.text_file import decode_lines

_CHUNK_BYTES = 1 << 20
_MAX_LINE_MIB = 64
_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    PRAGMA cache_size = -16384; -- KiB
    -- OUT's lines that no line of IN has claimed yet.
    CREATE TABLE results (key TEXT PRIMARY KEY, number INT, custom_id TEXT) WITHOUT ROWID;
    -- How often IN has had each text.
    CREATE TABLE copies (key TEXT PRIMARY KEY, count INT) WITHOUT ROWID;
    -- The line of IN that each custom_id belongs to.
    CREATE TABLE owners (custom_id TEXT PRIMARY KEY, key TEXT, number INT) WITHOUT ROWID;
    CREATE TABLE todo (number INTEGER PRIMARY KEY, key TEXT, text TEXT, custom_id TEXT);
"""


class Backlog:
    def __init__(self) -> None:
        self.total = self.done = self.failed = 0  # the last two are of earlier runs
        self.models: set[str] = set()  # those that answered in earlier runs
        # Without a name, SQLite makes a file that it unlinks at once, so no kill leaves it behind.
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)
        self.close = self._db.close

    def read(self, source: BufferedReader, output: Output) -> None:
        self._read_results(output)
        has_object = False
        for number, text in _lines(source):
            # Files that were joined have a byte-order mark in the middle.
            if text := text.removeprefix("\ufeff").strip():
                try:
                    custom_id, has_object = custom_id_of(text), True
                except UNREADABLE:
                    custom_id = None
                self._add(number, text, custom_id)
        if self.total and not has_object:
            raise WrongFile(
                f"no line of {source.name} is a JSON object; a batch has one request on each line"
            )
        self._check_all_claimed(source.name, output)

    def __iter__(self) -> Iterator[Line]:
        rows = self._db.execute(
            "SELECT todo.number, todo.key, text, custom_id, owners.number"
            " FROM todo LEFT JOIN owners USING (custom_id) ORDER BY todo.number"
        )
        for number, key, text, custom_id, owner in rows:
            if owner in (None, number):
                yield Line(number, key, text, custom_id, None)
            else:
                yield Line(number, key, text, None, owner)

    def _read_results(self, output: Output) -> None:
        for number, key, result in output.stored():
            try:
                row = key, number, result.custom_id
                self._db.execute("INSERT INTO results VALUES (?, ?, ?)", row)
                if result.custom_id is not None:
                    owner = result.custom_id, key
                    self._db.execute("INSERT INTO owners VALUES (?, ?, NULL)", owner)
            except sqlite3.IntegrityError:
                raise WrongFile(
                    f"{output.path}, line {number}, repeats an earlier result; remove it"
                ) from None
            self.done += 1
            self.failed += result.error is not None
            if result.response and (model := result.response.body.model):
                self.models.add(model)

    def _add(self, number: int, text: str, custom_id: str | None) -> None:
        execute, key = self._db.execute, key_of(text)
        self.total += 1
        if not execute("INSERT OR IGNORE INTO copies VALUES (?, 1)", (key,)).rowcount:
            (count,) = execute("SELECT count FROM copies WHERE key = ?", (key,)).fetchone()
            execute("UPDATE copies SET count = count + 1 WHERE key = ?", (key,))
            key = key_of(text, count)
        if execute("DELETE FROM results WHERE key = ?", (key,)).rowcount:
            row = number, custom_id, key
            execute("UPDATE owners SET number = ? WHERE custom_id = ? AND key = ?", row)
            return
        if custom_id is not None:
            execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", (custom_id, key, number))
        execute("INSERT INTO todo VALUES (?, ?, ?, ?)", (number, key, text, custom_id))

    def _check_all_claimed(self, name: str, output: Output) -> None:
        query = "SELECT count(*), min(number), custom_id FROM results"
        count, number, custom_id = self._db.execute(query).fetchone()
        if count:
            first = f"line {number}" + (f", for {custom_id[:100]!r}" if custom_id else "")
            raise WrongFile(
                f"{output.path} belongs to another input, or {name} has changed: it lacks the "
                f"requests of {count} of the {self.done} results, first that on {first}. Name "
                "another OUT, or remove those results to have their lines answered again"
            )


def _lines(source: BufferedReader) -> Iterator[tuple[int, str]]:
    number = 0

    def chunks() -> Iterator[bytes]:
        """A file without line ends would otherwise be held whole."""
        unbroken = 0
        while chunk := source.read(_CHUNK_BYTES):
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
            if unbroken >= _MAX_LINE_MIB << 20:
                raise WrongFile(f"{source.name}, line {number + 1}, is over {_MAX_LINE_MIB} MiB")
            yield chunk

    try:
        for number, text in enumerate(decode_lines(chunks(), source.name), 1):
            yield number, text
    except OSError as error:
        raise WrongFile(f"cannot read {source.name}: {error.strerror}") from None
