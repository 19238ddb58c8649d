"""Reads a checkpoint's JSON files, as tools and editors save them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.wire.errors import StartupError
from headrace.wire.text_file import read_text


def read_json(path: Path, keeps_null: Callable[[str], bool] = lambda _: False) -> dict[str, Any]:
    """A null counts as an absent key, unless `keeps_null` says that it means something there."""

    def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if value is not None or keeps_null(key)}

    try:
        content = json.loads(read_text(path), object_hook=without_nulls)
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
