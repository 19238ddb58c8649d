"""What can be said of the image without building it."""

import re
import tomllib

import yaml
from packaging.requirements import Requirement

from headrace.cli.settings_flags import list_settings
from headrace.wire.settings import EngineSettings
from tests.deploy.programs import DEPLOY
from tests.e2e.serving import ROOT

ARGUMENTS = dict(re.findall(r'^ARG (\w+)="(.*)"', (DEPLOY / "Dockerfile").read_text(), re.M))
CARDS = {"A100": 80, "L40S": 89, "H100": 90, "B200": 100, "B300": 103, "RTX 5090": 120}


def test_every_card_from_ampere_on_has_prebuilt_code():
    def runs_on(card, arch):
        """Code runs on its generation's later cards too, unless its name ends in a."""
        built = int(re.sub(r"\D", "", arch))
        return card == built or (card // 10 == built // 10 and card > built and arch[-1] != "a")

    archs = ARGUMENTS["CUDA_ARCHS"].split()
    assert [name for name, card in CARDS.items() if not any(runs_on(card, a) for a in archs)] == []


def test_the_images_torch_is_one_that_the_package_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"])
    version = ARGUMENTS["TORCH"].removeprefix("torch==").replace("*", "0")
    assert {version in each.specifier for each in needed if each.name == "torch"} == {True}


def test_the_compose_file_asks_for_a_gpu():
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["headrace"]
    (device,) = (each for each in list_settings(EngineSettings) if each.flag == "--device")
    assert service["environment"][device.variable] == "cuda"
