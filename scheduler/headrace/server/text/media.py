"""Finds where a prompt makes room for an image or a video, which the model would not be shown."""

from pathlib import Path

import numpy as np

from headrace.wire.json_file import read_json

_PLACEHOLDERS = {"an image": "image_token_id", "a video": "video_token_id"}


class MediaMarks:
    def __init__(self, folder: Path) -> None:
        file = folder / "config.json"
        fields = read_json(file) if file.exists() else {}
        ids = {key: value for key, value in fields.items() if isinstance(value, int)}
        self._opening = ids.get("vision_start_token_id")
        self._kinds = {ids[key]: kind for kind, key in _PLACEHOLDERS.items() if key in ids}

    def find(self, prompt: np.ndarray) -> str | None:
        """A placeholder counts only behind its opening mark, since random prompts hold any id."""
        if self._opening is None:
            return None
        opened = prompt[1:][prompt[:-1] == self._opening]
        return next((kind for id, kind in self._kinds.items() if id in opened), None)
