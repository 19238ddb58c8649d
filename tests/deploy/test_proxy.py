import threading
from concurrent.futures import ThreadPoolExecutor

from headrace.client import Client
from headrace.v1.inference_pb2 import GetLoadRequest
from tests.deploy.programs import DEPLOY, adapted, free_ports, running
from tests.e2e.serving import Served, eventually


def haproxy_config(folder):
    """The shipped file on free ports, and those ports by the ones that they replace."""
    shipped = ["50051", "50052", "50053", "9472", "9473"]
    ports = dict(zip(shipped, free_ports(5), strict=True))
    addresses = {
        f"{mark}{old}": f"{mark}{ports[old]}" for mark, old in zip(":::  ", shipped, strict=True)
    }
    return adapted(DEPLOY / "haproxy.cfg", folder, addresses), ports


def test_haproxy_lets_a_client_ping_through_a_silent_call(tiny_folder, tmp_path):
    config, ports = haproxy_config(tmp_path)
    with (
        Served(tiny_folder, echo_step_s=0.05, port=ports["50052"], metrics_port=ports["9472"]),
        running("haproxy", "-db", "-f", config),
        Client(f"127.0.0.1:{ports['50051']}", retries=0, keepalive_s=1) as client,
    ):
        client._stub.GetLoad(GetLoadRequest(), wait_for_ready=True)
        assert client.generate([70], max_tokens=100).token_ids == [70] * 100


def test_restarting_a_replica_behind_haproxy_loses_no_request(tiny_folder, tmp_path):
    (config, ports), done = haproxy_config(tmp_path), threading.Event()

    def replica(grpc, http):
        flags = {"port": ports[grpc], "metrics_port": ports[http], "drain_notice_s": 3}
        return Served(tiny_folder, echo_step_s=0.01, **flags)

    def keep_calling(id):
        # No retries, so that the client hides nothing.
        with Client(f"127.0.0.1:{ports['50051']}", retries=0) as client:
            client._stub.GetLoad(GetLoadRequest(), wait_for_ready=True)
            while not done.is_set():
                responses = client.stream([id], max_tokens=60)
                assert [token for each in responses for token in each.token_ids] == [id] * 60

    def has_served(server):
        eventually(
            lambda: server.metric("request_success_total") > 8 or any(c.done() for c in callers)
        )

    with (
        replica("50052", "9472") as first,
        replica("50053", "9473"),
        running("haproxy", "-db", "-f", config),
        ThreadPoolExecutor(8) as pool,
    ):
        callers = [pool.submit(keep_calling, id) for id in range(70, 78)]
        try:
            has_served(first)
            first.process.terminate()
            assert first.wait_for_exit() == 0
            with replica("50052", "9472") as restarted:
                has_served(restarted)
                done.set()
                for caller in callers:
                    caller.result()
        finally:
            done.set()
