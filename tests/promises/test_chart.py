"""Each of the release's chart values still has an effect."""

import yaml

from tests.deploy.test_helm import GATEWAY, LEAST, helm, render
from tests.promises.released import RELEASED

VALUES = yaml.safe_load((RELEASED / "values.yaml").read_text()) | LEAST


def switched_on(**sections):
    return VALUES | {name: VALUES[name] | changes for name, changes in sections.items()}


def with_one_change(values):
    """Yields the name of each value, and a copy of `values` in which it alone differs."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            for inner, changed in with_one_change(value):
                yield f"{name}.{inner}", values | {name: changed}
        else:
            yield name, values | {name: other_than(value)}


def other_than(value):
    match value:
        case bool():
            return not value
        case int():
            return value + 2
        case str():
            return value + "x"
        case list():
            return [{"name": "x"}]
    return {"x": "y"}


def test_every_value_changes_what_is_rendered():
    # Some values exclude others, so each needs to count in only one of these.
    on = {"enabled": True}
    installs = [
        switched_on(tls={"secret": "tls"}),
        switched_on(autoscaling=on, serviceMonitor=on, **GATEWAY),
    ]
    idle = {name for name, _ in with_one_change(VALUES)}
    for values in installs:
        before = helm("template", "mill", values=values)
        assert before.returncode == 0, before.stderr
        for name, changed in with_one_change(values):
            if name in idle:
                after = helm("template", "mill", values=changed)
                if after.returncode == 0 and after.stdout != before.stdout:
                    idle.remove(name)
    assert idle == set()


def test_the_objects_keep_their_names():
    assert render(switched_on(**GATEWAY)).keys() >= {
        (kind, name)
        for kind in ("Deployment", "Service")
        for name in ("mill-headrace", "mill-headrace-gateway")
    }
