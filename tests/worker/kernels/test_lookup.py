import torch

from headrace.worker.kernels.lookup import look_up
from headrace.worker.speculation import ngram


def test_it_finds_what_its_twin_finds(device):
    table = torch.randint(4, (5, 4200), generator=torch.Generator().manual_seed(0)).int()
    table[1, :9] = torch.tensor([7, 1, 2, 3, 8, 2, 9, 1, 2])
    table[2, 4090:4100] = table[2, 20:30] = torch.arange(10, 20)
    lasts = {1: 8, 2: 4097, 0: 2048, 4: 1, 3: 0}
    places = torch.tensor([[[row, last + n, 0] for n in range(3)] for row, last in lasts.items()])
    table, places = table.to(device.torch), places.int().to(device.torch)
    found, expected = table.new_full((2, 6, 8), -1)
    look_up(places, table, 6, found)
    ngram.look_up(places, table, 6, expected)
    assert torch.equal(found, expected)
    assert found[0].tolist() == [3, 8, 2, 9, 1, 2, 3, 8] and found[1, :2].tolist() == [18, 19]
