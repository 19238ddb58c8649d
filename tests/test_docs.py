import re

from headrace.cli.settings_flags import list_settings
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.wire.settings import EngineSettings
from tests.bench import publish
from tests.e2e.serving import ROOT


def test_the_documented_flags_are_the_real_ones():
    settings = [*list_settings(ServerSettings), *list_settings(EngineSettings)]
    documented = re.findall(r"^\| `(--\S+)`", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert documented == [each.flag for each in settings if not each.field.required]


def test_every_metric_is_documented():
    text = (ROOT / "docs/operations.md").read_text()
    names = [family.name for family in Metrics("x_", "model").registry.collect()]
    assert [name for name in names if name[:2] == "x_" and f"`{name[2:]}" not in text] == []


def test_the_published_tables_are_those_of_the_results_file():
    assert [page for page in publish.PAGES if publish.filled(page) != page.read_text()] == []
    shown = publish.MARKED.findall((ROOT / "docs/performance.md").read_text())
    assert sorted(name for _, name, _ in shown) == sorted(publish.TABLES)


def test_the_architecture_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+\.(?:py|cu))`", (ROOT / "docs/architecture.md").read_text())
    folders = ("proto", "scheduler", "worker", "client", "tests")
    files = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.*")]
    missing = {name for name in named if not any(file.endswith(f"/{name}") for file in files)}
    assert missing == {"worker/model/families/MODEL_TYPE.py"}
