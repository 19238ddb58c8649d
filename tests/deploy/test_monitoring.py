import contextlib
import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import grpc

from headrace.client import build_request
from headrace.server.telemetry import gpu_metrics
from tests.deploy.programs import DEPLOY, adapted, free_ports, running
from tests.e2e.serving import ROOT, Served, eventually, require_tool

ALERTS = DEPLOY / "prometheus/alerts.yml"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
QUERIES = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", [])]
VARIABLES = {"$model": ".+", "$instance": ".+", "$__rate_interval": "1m"}


def has_data(port, query):
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            series = json.load(reply)["data"]["result"]
    except OSError:
        return False
    return any(math.isfinite(float(each["value"][1])) for each in series)


def test_prometheus_answers_every_dashboard_query_that_needs_no_gpu(tiny_folder, tmp_path):
    (port,) = free_ports(1)
    unanswered = {query for query in QUERIES if "headrace_gpu_" not in query}
    assert len(unanswered) > 25

    def load_and_ask():
        for prompt in ("a mill by the river", ""):
            with contextlib.suppress(grpc.RpcError):
                server.stub.Generate(build_request(prompt, max_tokens=8))
        unanswered.difference_update([query for query in unanswered if has_data(port, query)])
        return not unanswered

    with Served(tiny_folder, admin=True) as server:
        changes = {"headrace:9470": server.http_target, "interval: 5s": "interval: 1s"}
        changes["alerts.yml"] = ALERTS
        config = adapted(DEPLOY / "prometheus/prometheus.yml", tmp_path, changes)
        flags = f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address=127.0.0.1:{port}"
        prometheus = running("prometheus", f"--config.file={config}", *flags)
        with prometheus, contextlib.suppress(AssertionError):  # the next one says which query
            eventually(load_and_ask, patience_s=60)
        exported = server.get("/metrics")[1]
    assert not unanswered
    for name in re.findall(r"\bheadrace_(?!gpu_)\w+\b(?!:)", ALERTS.read_text()):
        assert f"\n{name}{{" in exported


def test_the_gpu_metrics_that_are_queried_exist():
    queried = set(re.findall(r"headrace_gpu_(\w+)", " ".join([*QUERIES, ALERTS.read_text()])))
    assert queried == {*gpu_metrics._GAUGES, "throttled"}


def test_each_alert_fires_when_it_should_and_is_explained():
    subprocess.run([require_tool("promtool"), "test", "rules", ALERT_TESTS], check=True)
    for alert in re.findall(r"- alert: (\w+)", ALERTS.read_text()):
        assert alert in ALERT_TESTS.read_text()
        assert alert in (ROOT / "docs/operations.md").read_text()
