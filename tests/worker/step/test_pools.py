from dataclasses import replace

import torch

from headrace.wire.plan import Plan, Transfer
from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.loading.config import read_spec
from headrace.worker.step.host_pool import HostPool
from headrace.worker.step.pools import Pools


def test_each_shape_of_kv_gets_a_pool_and_all_go_to_the_host_and_back(tiny_folder):
    spec = read_spec(tiny_folder)
    usual = spec.layers[0]
    wide = replace(usual, mixer=replace(usual.mixer, head_dim=32, fp8_kv=True))
    pools = Pools(replace(spec, layers=(usual, wide, usual)), 8, torch.float32, torch.device("cpu"))
    pools.allocate([3])
    assert [each.shape[-1] for each in pools.by_layer] == [16, 32, 16]
    assert pools.block_bytes == [2 * 2 * 8 * (2 * 16 * 4 + 32)]
    for value, cache in enumerate(pools.by_layer, start=1):
        cache[1] = value
    host = HostPool(CpuDevice(), pools, [1])
    with host.around_runs(
        Plan(transfers=[Transfer(1, 0, True), Transfer(3, 0, False)], after_transfers=1)
    ):
        assert [each[3].float().unique().item() for each in pools.by_layer] == [1, 2, 3]
