import re

from headrace.cli.settings_flags import list_settings
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.wire.settings import EngineSettings
from tests.e2e.serving import ROOT


def test_the_documented_flags_are_the_real_ones():
    settings = [*list_settings(ServerSettings), *list_settings(EngineSettings)]
    documented = re.findall(r"^\| `(--\S+)`", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert documented == [each.flag for each in settings if not each.field.required]


def test_every_metric_is_documented():
    text = (ROOT / "docs/operations.md").read_text()
    names = [family.name for family in Metrics("x_", "model").registry.collect()]
    assert [name for name in names if name[:2] == "x_" and f"`{name[2:]}" not in text] == []
