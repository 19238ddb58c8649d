"""A real gRPC server whose answers a test chooses, for faults that a model cannot make on cue."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc

from headrace.v1 import inference_pb2 as pb
from headrace.v1 import inference_pb2_grpc as rpc


class Call(NamedTuple):
    request: pb.GenerateRequest
    metadata: dict[str, str]
    peer: str


class ScriptedServer(rpc.InferenceServiceServicer):
    """Each call to GenerateStream takes the next of `script`; after those, each is answered."""

    def __init__(self, port=0):
        self.script = []
        self.load = pb.GetLoadResponse(max_running=4, max_waiting=4)
        self.calls = []
        self.cancelled = threading.Event()
        self._lock = threading.Lock()
        self._server = grpc.server(ThreadPoolExecutor(32))
        rpc.add_InferenceServiceServicer_to_server(self, self._server)
        self.target = f"127.0.0.1:{self._server.add_insecure_port(f'127.0.0.1:{port}')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    def GenerateStream(self, request, context):
        metadata = dict(context.invocation_metadata())
        with self._lock:
            self.calls.append(Call(request, metadata, context.peer()))
            act = self.script.pop(0) if self.script else answer
        return act(self, request, context)

    def Generate(self, request, context):
        whole = pb.GenerateResponse()
        responses = list(self.GenerateStream(request, context))
        for response in responses:
            whole.MergeFrom(response)
        whole.text = "".join(response.text for response in responses)
        return whole

    def GetLoad(self, request, context):
        return self.load

    def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(
            model="scripted",
            device="cpu",
            vocab_size=1000,
            max_sequence_len=10_000,
            has_chat_template=True,
        )


def answer(server, request, context):
    count = request.stopping.max_tokens or 3
    for token in range(count - 1):
        yield pb.GenerateResponse(text=f"{token} ", token_ids=[token])
    yield pb.GenerateResponse(text="end", token_ids=[count], finish_reason=pb.FINISH_REASON_STOP)


def fail(code, *, pushback_ms=None, after_tokens=0):
    def act(server, request, context):
        for token in range(after_tokens):
            yield pb.GenerateResponse(text=f"{token} ", token_ids=[token])
        if pushback_ms is not None:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", str(pushback_ms))])
        context.abort(code, "as scripted")

    return act


def hang_before_answering(server, request, context):
    context.add_callback(server.cancelled.set)
    server.cancelled.wait()
    yield from ()


def hang(server, request, context):
    context.add_callback(server.cancelled.set)
    yield pb.GenerateResponse(text="first", token_ids=[0])
    server.cancelled.wait()
