"""What the first release left behind."""

import json
from pathlib import Path

RELEASED = Path(__file__).parent / "0.1.0"


def recorded(name):
    return json.loads((RELEASED / name).read_text())
