"""The chart renders what Kubernetes accepts, with command lines that the programs accept."""

import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from headrace.cli.parser import Parser
from headrace.cli.settings_flags import add_settings, read_settings
from headrace.server.settings import ServerSettings
from headrace.wire.settings import EngineSettings
from tests.deploy.programs import DEPLOY
from tests.e2e.serving import require_tool

LEAST = {"image": "headrace:1", "model": "Qwen/Qwen3-4B"}
GATEWAY = {"gateway": {"enabled": True, "image": "smg:1", "apiKeySecret": "key"}}
SECURED = {"tls": {"secret": "tls", "mutual": True}, "tokenSecret": "tokens"}
EXTRAS = {
    "adminTokenSecret": "admins",
    "autoscaling": {"enabled": True},
    "http": {"enabled": True},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}},
    "drain": {"timeoutSeconds": 300.5},
    "maxUnavailable": "25%",
    "runtimeClassName": "nvidia",
    "settings": {
        "max-request-bytes": 8_000_000,
        "prefix-cache": False,
        "gpu-memory-fraction": 0.85,
        "served-model-name": 'a: "b" #c',
        "metrics-prefix": "vllm:",
        "lora": ["a=/cache/a", "b=/cache/b, c"],
    },
}


def helm(*command, values):
    command = [require_tool("helm"), *command, DEPLOY / "helm", "--values", "-"]
    return subprocess.run(command, input=json.dumps(LEAST | values), text=True, capture_output=True)


def render(values):
    rendered = helm("template", "mill", values=values)
    assert rendered.returncode == 0, rendered.stderr
    manifests = filter(None, yaml.safe_load_all(rendered.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


def pod_of(manifests, name="mill-headrace"):
    return manifests["Deployment", name]["spec"]["template"]["spec"]


def settings_of(pod):
    parser, kinds = Parser(), (ServerSettings, EngineSettings)
    for kind in kinds:
        add_settings(parser, kind.__name__, kind)
    args = parser.parse_args(pod["containers"][0]["args"])
    return [read_settings(args, kind) for kind in kinds]


@pytest.mark.parametrize("values", [{}, SECURED | EXTRAS, GATEWAY])
def test_it_lints_and_fits_kubernetes_schemas(values):
    linted = helm("lint", "--strict", values=values)
    assert linted.returncode == 0, linted.stdout
    for (kind, _), manifest in render(values).items():
        if kind != "ServiceMonitor":  # the operator's, so Kubernetes has no schema for it
            for version in ("1.27", "1.36"):
                assert kubernetes_validate.validate(manifest, version, strict=True) == version


def test_values_reach_the_server_and_the_drain_fits_the_grace_period():
    manifests = render(SECURED | EXTRAS)
    server, engine = settings_of(pod := pod_of(manifests))
    assert (server.max_request_bytes, server.model_name) == (8_000_000, 'a: "b" #c')
    assert (engine.prefix_cache, engine.gpu_memory_fraction) == (False, 0.85)
    assert engine.lora == ("a=/cache/a", "b=/cache/b, c")
    assert (
        pod["terminationGracePeriodSeconds"] > server.drain_notice_s + server.drain_timeout_s > 305
    )

    plain = pod_of(render({}))
    assert pod["runtimeClassName"] == "nvidia" and "runtimeClassName" not in plain
    assert settings_of(plain)[0].http_port is None

    (container,) = pod["containers"]
    mounts = tuple(each["mountPath"] + "/" for each in container["volumeMounts"])
    files = server.tls_cert, server.tls_key, server.tls_client_ca, server.token_file
    assert all(file.startswith(mounts) for file in (*files, server.admin_token_file))
    assert engine.admin and not settings_of(plain)[1].admin
    (http,) = manifests["Service", "mill-headrace-http"]["spec"]["ports"]
    assert {"name": "http", "containerPort": server.http_port} in container["ports"]
    assert (http["port"], http["appProtocol"]) == (server.http_port, "https")
    assert "httpGet" in container["readinessProbe"]
    (metric,) = manifests["HorizontalPodAutoscaler", "mill-headrace"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "vllm:num_requests_waiting"


@pytest.mark.parametrize(
    ("values", "device", "age_s"),
    [
        ({}, "cuda", 300),
        ({"settings": {"device": "cpu", "max-connection-age-s": 60}}, "cpu", 60),
        ({"settings": {"device": None, "max-connection-age-s": None}}, "auto", None),
        ({"env": [{"name": "HEADRACE_DEVICE", "value": "cpu"}]}, "cpu", 300),
        ({"env": [{"name": "HEADRACE_MAX_CONNECTION_AGE_S", "value": "60"}]}, "cuda", 60),
        ({"resources": None}, "auto", 300),
        ({"resources": {"limits": {"nvidia.com/gpu": None, "cpu": 8}}}, "auto", 300),
        ({"resources": {"limits": {"nvidia.com/gpu": "0"}}}, "auto", 300),
        ({"resources": {"limits": {"nvidia.com/gpu": 0, "nvidia.com/mig-3g": "1"}}}, "cuda", 300),
        (GATEWAY, "cuda", None),
    ],
)
def test_the_default_device_and_connection_age_give_way(values, device, age_s, monkeypatch):
    pod = pod_of(render(values))
    for variable in pod["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    server, engine = settings_of(pod)
    assert (engine.device, server.max_connection_age_s) == (device, age_s)


def test_the_gateway_finds_the_replicas_and_nothing_else():
    from smg.launch_router import parse_router_args

    manifests = render(GATEWAY)
    gateway = parse_router_args(pod_of(manifests, "mill-headrace-gateway")["containers"][0]["args"])
    server, _ = settings_of(pod_of(manifests))
    assert server.vllm_api and gateway.service_discovery_port == server.port
    assert pod_of(manifests)["containers"][0]["readinessProbe"]["grpc"]["port"] == server.port
    found = [
        name
        for (kind, name), each in manifests.items()
        if kind == "Deployment"
        and gateway.selector.items() <= each["spec"]["template"]["metadata"]["labels"].items()
    ]
    assert found == ["mill-headrace"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "model is required"),
        ({"settings": {"drain-timeout-s": 900}}, "settings.drain-timeout-s is set by the chart"),
        ({"tls": {"mutual": True}}, "tls.mutual needs tls.secret"),
        (GATEWAY | SECURED, "without TLS or a token"),
        ({"gateway": {"enabled": True, "image": "smg:1"}}, "gateway.apiKeySecret is required"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    assert cause in helm("template", "mill", values=values).stderr
