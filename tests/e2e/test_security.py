import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from headrace.client import Client, HeadraceError, Tls
from headrace.server.telemetry.tracing import Tracer
from tests.e2e.serving import Served, eventually


def issue(authority, folder, name):
    certificate = authority.issue_cert("127.0.0.1")
    paths = [folder / f"{name}.{kind}" for kind in ("ca", "crt", "key")]
    blobs = authority.cert_pem, certificate.cert_chain_pems[0], certificate.private_key_pem
    for path, blob in zip(paths, blobs, strict=True):
        blob.write_to_path(path)
    return paths


def status(server, **options):
    """The same over gRPC and HTTP."""
    found = grpc_status(server, **options)
    assert found == http_status(server, **options)
    return found


def grpc_status(server, **options):
    with Client(server.target, retries=0, **options) as client:
        try:
            assert client.generate([70], max_tokens=1).token_ids == [70]
        except HeadraceError as error:
            return error.code.name
    return "OK"


def http_status(server, tls=None, token=None, metadata=None):
    context = ssl.create_default_context(cafile=tls.ca if tls else None)
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    headers = {"Authorization": f"Bearer {token}"} if token else metadata
    try:
        code, _ = server.post(
            "/v1/completions", {"prompt": [70], "max_tokens": 1}, headers, context
        )
    except OSError:
        return "UNAVAILABLE"
    return {200: "OK", 401: "UNAUTHENTICATED"}[code]


def test_mutual_tls_with_certificates_that_change(tiny_folder, tmp_path):
    ca, cert, key = issue(trustme.CA(), tmp_path, "server")
    callers, *ours = issue(trustme.CA(), tmp_path, "caller")
    strangers_ca, *strangers = issue(trustme.CA(), tmp_path, "stranger")
    flags = {"tls_cert": cert, "tls_key": key, "tls_client_ca": callers}
    with Served(tiny_folder, echo_step_s=0, http_port=0, **flags) as server:
        assert status(server, tls=Tls(ca, *ours)) == "OK"
        for refused in (None, Tls(ca), Tls(ca, *strangers)):
            assert status(server, tls=refused) == "UNAVAILABLE"

        new_ca, new_cert, new_key = issue(trustme.CA(), tmp_path, "renewed")
        new_cert.replace(cert)  # half a renewal must leave the old pair in use
        assert status(server, tls=Tls(ca, *ours)) == "OK"
        new_key.replace(key)
        assert status(server, tls=Tls(new_ca, *ours)) == "OK"
        assert status(server, tls=Tls(ca, *ours)) == "UNAVAILABLE"

        strangers_ca.replace(callers)
        assert status(server, tls=Tls(new_ca, *strangers)) == "OK"
        assert status(server, tls=Tls(new_ca, *ours)) == "UNAVAILABLE"
        assert not server.logs(level="error")


def test_bearer_tokens_guard_the_service_but_not_its_health(tiny_folder, tmp_path):
    (tokens := tmp_path / "tokens").write_bytes(b"\xef\xbb\xbfs3cret\r\n# a comment\r\n\r\n")
    with Served(tiny_folder, echo_step_s=0, http_port=0, token_file=tokens) as server:
        assert status(server, token="s3cret") == "OK"
        assert {status(server, token=each) for each in (None, "s3cre", "#")} == {"UNAUTHENTICATED"}
        health = health_pb2_grpc.HealthStub(server.channel()).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        assert server.post("/health", {})[0] == 405 and server.post("/v1/models", {})[0] == 401
        for key, code in (("s3cret", 200), ("s3cre", 401)):
            assert server.post("/tokenize", {"prompt": "a"}, {"X-Api-Key": key})[0] == code
        tokens.write_text("n3wer\r\nn3wer\u200b\r\n", "utf-16")
        assert status(server, token="n3wer") == "OK"
        assert status(server, token="s3cret") == "UNAUTHENTICATED"
        tokens.write_text("café\n", "cp1252")  # a change that cannot be read changes nothing
        assert status(server, token="n3wer") == "OK"
        unusable, unreadable = eventually(lambda: (w := server.logs(level="warning"))[1:] and w)
        assert unusable["message"].startswith("1 of the tokens")
        assert "line 1, is not UTF-8 text" in unreadable["message"]
        assert "s3cret" not in "".join(server.lines)


def test_it_listens_on_loopback_alone_by_default(tiny):
    assert tiny.target.startswith("127.0.0.1:") and tiny.http_target.startswith("127.0.0.1:")


@pytest.fixture
def collector():
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    spans, server = [], grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}", spans
    server.stop(0)


def test_a_span_joins_the_callers_trace(tiny_folder, collector):
    endpoint, spans = collector
    with Served(tiny_folder, echo_step_s=0, http_port=0, otlp_endpoint=endpoint) as server:
        assert status(server, metadata={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}) == "OK"
        server.process.terminate()
        assert server.wait_for_exit() == 0
    assert [span.name for span in spans][1:] == ["POST /v1/completions"]
    for span in spans:
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)


def test_a_span_names_the_adapter_as_its_model(collector):
    endpoint, spans = collector
    tracer = Tracer(endpoint, "base")
    for fields in ({}, {"adapter": "sql"}):
        tracer.record("Generate", {}, {"duration_s": 0, "status": "OK"} | fields)
    tracer.close()
    named = (each for span in spans for each in span.attributes if each.key.endswith(".model"))
    assert [each.value.string_value for each in named] == ["base", "sql"]
