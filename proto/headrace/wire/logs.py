"""Logging for all three processes: JSON lines on stderr, or readable text on a terminal.

Values go in fields, which are always quoted: `log.info("ready", extra={"port": 50051})`.
"""

import json
import logging
import os
import sys
from datetime import UTC, datetime

# The server sets this for its children.
LEVEL_VARIABLE = "HEADRACE_LOG_LEVEL"

_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def configure_logging(process: str, level: str | None = None) -> None:
    """Headrace logs from `level` up (default: the server's); libraries log warnings and errors."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    level = level or os.environ.get(LEVEL_VARIABLE) or "info"
    for ours in ("headrace", "__main__"):
        logging.getLogger(ours).setLevel(level.upper())


class _Formatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process
        self._on_terminal = sys.stderr.isatty()

    def format(self, record: logging.LogRecord) -> str:
        return self._as_text(record) if self._on_terminal else self._as_json(record)

    def _as_json(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)

    def _as_text(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%H:%M:%S"), f"{self._process:9}"]
        if record.levelno > logging.INFO:
            words.append(f"{record.levelname.lower()}:")
        words.append(record.getMessage())
        words += [f"{name}={value!r}" for name, value in _fields(record).items()]
        # Control characters could forge a line or drive the terminal.
        line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(words))
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _RECORD_ATTRIBUTES}
