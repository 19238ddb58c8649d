"""The server's life: listen, load, serve, then drain or fail."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Coroutine
from typing import Any

from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec.structs import replace

from headrace.server.calls.draining import Drain, Port
from headrace.server.calls.security import check_admin_access, tls_certificates
from headrace.server.calls.sockets import join, listen
from headrace.server.calls.supervisor import Supervisor
from headrace.server.http.monitoring import MonitoringServer
from headrace.server.process.children import Children
from headrace.server.process.download import resolve_checkpoint, resolve_draft
from headrace.server.requests.accounting import Ledger
from headrace.server.requests.adapter_slots import AdapterSlots
from headrace.server.requests.constraints import Constraints
from headrace.server.requests.control import Control
from headrace.server.requests.engine import Engine
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.gate import Gate
from headrace.server.requests.sampling_options import read_generation_config
from headrace.server.rpc.admin_service import AdminService
from headrace.server.rpc.calls import Calls
from headrace.server.rpc.dispatcher import Dispatcher, Servicer
from headrace.server.rpc.draining import GrpcPort
from headrace.server.rpc.health import Health
from headrace.server.rpc.listeners import create_grpc_server
from headrace.server.rpc.service import InferenceService
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.admin_metrics import AdminCollector
from headrace.server.telemetry.metrics import Metrics
from headrace.server.text.tokenizer import Tokenizer
from headrace.wire.adapters import count_slots, first_adapters
from headrace.wire.draft_heads import is_dflash
from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings

log = logging.getLogger(__name__)

_REAP_S = 0.05
_WATCH_EVERY_S = 0.5
# The scheduler times the worker's steps, and should be the one to report a stuck worker.
_SCHEDULER_GRACE_S = 2.0


class Server:
    def __init__(self, settings: ServerSettings, engine_settings: EngineSettings) -> None:
        self.downloading = False
        self._started_at = time.monotonic()
        self._settings = settings
        self._engine_settings = engine_settings
        self._children: Children | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._cleanup = contextlib.ExitStack()
        # Why the server failed, or None if it was asked to stop.
        self._outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._metrics = Metrics(settings.metrics_prefix, settings.model_name)
        self._health = Health()
        self._calls = Calls(settings.write_timeout_s)
        self._metrics.is_ready = lambda: self._health.serving
        ledger = Ledger(self._metrics)
        self._engine = Engine(ledger, on_failure=self._end)
        self._frontend = Frontend(settings, self._engine, ledger)
        self._control: Control | None = None

    async def run(self) -> int:
        """Serves until a signal or a failure, and returns the exit status."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        with self._cleanup:
            await self._listen()
            self._start(self._load())
            failure = await self._outcome
            self._health.close()
            reason = "the engine has failed" if failure else "the server has shut down"
            self._engine.close(reason)
            await self._drain.end_calls(reason)
            if failure:
                await asyncio.sleep(_REAP_S)  # a process closes its sockets before it is dead
                killed = self._children.killed() if self._children else []
                log.error("%s", "; ".join([failure, *killed]))
            for task in self._tasks:
                task.cancel()
        return 1 if failure else 0

    async def _listen(self) -> None:
        settings, frontend, tracer = self._settings, self._frontend, None
        check_admin_access(settings, self._engine_settings.admin)
        servicers: list[Servicer] = [InferenceService(frontend)]
        if settings.otlp_endpoint is not None:
            try:
                from headrace.server.telemetry.tracing import Tracer
            except ModuleNotFoundError:
                raise StartupError("--otlp-endpoint needs Headrace's extra 'tracing'") from None
            tracer = Tracer(settings.otlp_endpoint, settings.model_name)
            self._cleanup.callback(tracer.close)
        if settings.vllm_api:
            try:
                from headrace.server.rpc.vllm_service import VllmService
            except ModuleNotFoundError:
                raise StartupError("--vllm-api needs Headrace's extra 'gateway'") from None
            servicers.append(VllmService(frontend, self._health, self._calls))
        supervisor = Supervisor(settings.token_file, frontend.ledger, tracer)
        dispatcher = Dispatcher(frontend, self._calls, supervisor)
        handlers = [*map(dispatcher.handlers, servicers)]
        if self._engine_settings.admin:
            servicers.append(admin := self._admin_service())
            guard = Supervisor(settings.admin_token_file, frontend.ledger, tracer)
            handlers.append(Dispatcher(frontend, self._calls, guard).handlers(admin))
        tls = tls_certificates(settings)
        monitoring = listen(settings.host, settings.metrics_port, "--metrics-port")
        self._grpc, port = create_grpc_server(settings, tls)
        ports: list[Port] = [GrpcPort(self._grpc, self._calls, settings.drain_timeout_s)]
        self._addresses = {"grpc": join(settings.host, port)}
        if settings.http_port is not None:
            from headrace.server.http.port import HttpPort  # aiohttp is slow to import

            listener = listen(settings.host, settings.http_port, "--http-port")
            ports.append(http := HttpPort(frontend, supervisor))
            await http.start(listener, tls)
            address = join(settings.host, listener.getsockname()[1])
            self._addresses["url"] = f"{'https' if tls else 'http'}://{address}"
        self._drain = Drain(ports, settings.drain_timeout_s)
        self._grpc.add_generic_rpc_handlers(handlers)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)  # type: ignore[arg-type]
        names = [each.descriptor.full_name for each in servicers]
        names += [health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)
        await self._grpc.start()
        MonitoringServer(monitoring, self._metrics)
        address = join(settings.host, monitoring.getsockname()[1])
        log.info("listening", extra={**self._addresses, "http": address})

    def _admin_service(self) -> AdminService:
        self._control = control = Control(self._engine, self._health.set_has_weights)
        metrics = self._metrics
        metrics.registry.register(AdminCollector(metrics.prefix, metrics.model_name, control))
        self._start(control.probe())
        return AdminService(self._frontend, control)

    async def _load(self) -> None:
        settings, engine_settings = self._settings, self._engine_settings
        room = count_slots(engine_settings), first_adapters(engine_settings)
        adapters = AdapterSlots(settings.model_name, *room)
        self.downloading = True
        folder = await asyncio.to_thread(
            resolve_checkpoint, settings.model, settings.revision, engine_settings
        )
        config = read_generation_config(folder)
        if draft := await asyncio.to_thread(resolve_draft, engine_settings):
            engine_settings = replace(engine_settings, speculate=str(draft))
        self.downloading = False

        # The worker takes longest, so it starts before the tokenizer is even imported.
        self._children = children = Children(engine_settings, folder, settings.log_level)
        self._cleanup.callback(children.kill)
        await asyncio.get_running_loop().create_unix_connection(
            lambda: self._engine, sock=children.scheduler_socket
        )
        for name, process in children.processes.items():
            self._metrics.watch_process(name, process.pid)
        chats = settings.allow_special_tokens, settings.chat_template, settings.tool_format
        tokenizer = await asyncio.to_thread(Tokenizer, folder, *chats)
        if draft and not is_dflash(draft):  # a head has no tokenizer
            await asyncio.to_thread(tokenizer.check_same_vocabulary, draft)
        constraints = await asyncio.to_thread(Constraints, tokenizer, config)
        self._cleanup.callback(constraints.close)
        # A full garbage collection over the imported modules would pause every stream.
        gc.freeze()

        capacity = await asyncio.shield(self._engine.capacity)
        if capacity.gpu_uuid:
            self._watch_gpu(capacity.gpu_uuid)
        await self._engine.share(constraints.vocabulary)
        if self._outcome.done():
            return
        gate = Gate(
            settings,
            engine_settings.max_logprobs,
            capacity,
            tokenizer,
            config,
            constraints,
            adapters,
        )
        self._frontend.open(gate)
        self._health.set_serving(True)
        self._start(self._watch_scheduler())
        facts = {
            "model": settings.model_name,
            **self._addresses,
            "device": capacity.device,
            "max_sequence_len": capacity.max_sequence_len,
            "startup_s": round(time.monotonic() - self._started_at, 2),
        }
        log.info("ready", extra=facts)

    async def _watch_scheduler(self) -> None:
        """The watchdog: fails the server if the scheduler stays silent while it has work."""
        engine = self._engine
        # Counting polls, not clock time, forgives a pause of the server itself.
        while engine.silent_s <= self._engine_settings.step_timeout_s + _SCHEDULER_GRACE_S:
            await asyncio.sleep(_WATCH_EVERY_S)
            if engine.live or engine.commands:
                engine.silent_s += _WATCH_EVERY_S
        self._end(f"the scheduler is stuck: it has said nothing for {engine.silent_s:g} s")

    def _watch_gpu(self, uuid: str) -> None:
        try:
            from headrace.server.telemetry.gpu_metrics import GpuCollector
        except ModuleNotFoundError:
            log.warning("there will be no GPU metrics: nvidia-ml-py is not installed")
            return
        metrics = self._metrics
        metrics.registry.register(GpuCollector(metrics.prefix, metrics.model_name, uuid))

    def _on_signal(self, number: signal.Signals) -> None:
        if self._health.is_open:
            self._health.set_serving(False)
            self._frontend.draining = True
            if self._control:
                self._control.retire()
            # Ctrl-C comes from a person, not from an orchestrator with balancers to tell.
            self._start(self._retire(self._settings.drain_notice_s * (number == signal.SIGTERM)))
        else:
            log.info("stopping at once")
            self._end(None)

    async def _retire(self, notice_s: float) -> None:
        requests = len(self._engine.live)
        log.info("draining; a second signal stops at once", extra={"requests": requests})
        await asyncio.sleep(notice_s)
        self._health.close()
        await self._drain.finish_calls()
        if requests := len(self._engine.live):
            log.warning("the drain has timed out", extra={"requests": requests})
        self._end(None)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` in the background. If it fails, the server does."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                if not isinstance(error, StartupError):
                    log.error("unexpected error", exc_info=error)
                self._end(str(error) or repr(error))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        self._tasks.add(task)

    def _end(self, failure: str | None) -> None:
        """The first cause counts; the others follow from it."""
        if not self._outcome.done():
            self._outcome.set_result(failure)
