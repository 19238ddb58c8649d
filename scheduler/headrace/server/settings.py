"""The server's settings. Each field is a flag of `headrace serve` and a `HEADRACE_*` variable."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_DAY_S = 86400
_Timeout = Annotated[float, Meta(gt=0, le=_DAY_S)]
_Delay = Annotated[float, Meta(ge=0, le=_DAY_S)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Name = Annotated[str, Meta(min_length=1)]


class ServerSettings(Struct, frozen=True, kw_only=True):
    """A field's last annotation is its help."""

    model: Annotated[_Name, "a Hugging Face name or a folder"]
    revision: Annotated[str | None, "the hub's branch, tag or commit (default: main)"] = None
    served_model_name: Annotated[
        str | None, "the model's name in requests and metrics (default: MODEL)"
    ] = None

    host: Annotated[_Name, "address to listen on; 0.0.0.0 or :: for all"] = "127.0.0.1"
    port: Annotated[_Port, "gRPC port; 0 takes a free one"] = 50051
    metrics_port: Annotated[_Port, "HTTP port for /metrics, /healthz and /readyz"] = 9470
    http_port: Annotated[
        _Port | None, "port for OpenAI's and Anthropic's HTTP APIs (default: off)"
    ] = None
    vllm_api: Annotated[bool, "also serve vLLM's gRPC service, for gateways such as SMG"] = False
    metrics_prefix: Annotated[
        str,
        Meta(pattern="^[a-zA-Z_:][a-zA-Z0-9_:]*$"),
        "start of each metric's name; vllm: suits dashboards made for vLLM",
    ] = "headrace_"

    max_waiting: Annotated[
        int, Meta(ge=0, le=1 << 20), "most requests waiting for a place in the batch"
    ] = 1024
    queue_timeout_s: Annotated[_Timeout, "longest wait before a request first runs"] = 30.0
    write_timeout_s: Annotated[_Timeout, "longest wait for a caller that does not read"] = 30.0
    max_request_bytes: Annotated[int, Meta(ge=1024, le=1 << 30), "largest request message"] = (
        4 << 20
    )
    max_stop_strings: Annotated[int, Meta(ge=0, le=1024), "most stop strings in a request"] = 16
    max_stop_bytes: Annotated[int, Meta(ge=1, le=4096), "longest stop string"] = 256
    max_connection_age_s: Annotated[
        Annotated[float, Meta(ge=1, le=_DAY_S)] | None,
        "make callers reconnect this often, to find new replicas (default: never)",
    ] = None

    drain_notice_s: Annotated[_Delay, "after SIGTERM, keep accepting while balancers notice"] = 5.0
    drain_timeout_s: Annotated[_Delay, "after that, longest wait for requests to end"] = 120.0

    tls_cert: Annotated[str | None, "PEM certificate chain; turns on TLS, reloaded on change"] = (
        None
    )
    tls_key: Annotated[str | None, "PEM private key of the certificate"] = None
    tls_client_ca: Annotated[
        str | None, "PEM authorities; callers must show a certificate of theirs"
    ] = None
    token_file: Annotated[
        str | None, "bearer tokens, one a line; callers must send one of them"
    ] = None
    admin_token_file: Annotated[str | None, "the same for AdminService, which takes no others"] = (
        None
    )
    allow_special_tokens: Annotated[
        bool, "let special tokens typed in chat messages act as control tokens"
    ] = False
    chat_template: Annotated[
        str | None, "a Jinja file that renders chats (default: the checkpoint's)"
    ] = None
    tool_format: Annotated[
        str | None, "how the model writes calls and reasoning (default: as recognized)"
    ] = None

    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], "info logs a line for each request"
    ] = "info"
    log_prompts: Annotated[bool, "put the start of each prompt in its request's log line"] = False
    otlp_endpoint: Annotated[
        str | None, "URL of an OTLP/gRPC collector that gets a span for each request"
    ] = None

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model
