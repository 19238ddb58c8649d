from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.recurrence import CudaRecurrence
from headrace.worker.backends.plain.recurrence import PlainRecurrence, State, advance
from headrace.worker.base.batch import POSITION, Batch, Kind, Limits, expand
from headrace.worker.kernels.recurrent.chunked import Chunked
from headrace.worker.kernels.recurrent.delta_step import DeltaStep
from headrace.worker.kernels.recurrent.general_step import GeneralStep
from headrace.worker.model.specs import DeltaNetSpec
from headrace.worker.model.weights import DeltaWeights, Norm
from tests.worker.devices import HAS_GPU
from tests.worker.kernels.twins import ROUNDING, assert_rows_close

LIMITS = Limits(max_model_len=9000, max_running=256, max_batch_tokens=8192, block_size=16)
SIZES = "key_heads", "value_heads", "key_dim", "value_dim", "conv_width"
NARROW = 2, 4, 128, 128, 4  # the fewest heads at which both kinds have neighbours
ODD = 1, 3, 24, 40, 3
STEPS = [pytest.param(DeltaStep, marks=pytest.mark.hopper), GeneralStep]
FULL_SIZES = [(16, 32, 128, 128, 4), (16, 48, 128, 128, 4), (8, 24, 128, 128, 4)]


class Case:
    """Rows are given as (first position, tokens), and take slots from the last one down."""

    def __init__(
        self, device, sizes, step=GeneralStep, dtype=torch.bfloat16, apart=False, sms=None
    ):
        self.device, self.dtype, self.apart = device, dtype, apart
        self.spec = spec = DeltaNetSpec(**dict(zip(SIZES, sizes, strict=True)), norm_eps=1e-6)
        # The first head forgets almost nothing, and the last one everything.
        rates = torch.linspace(-12, 5, spec.value_heads, device=device.torch)
        norm = Norm(1 + self.random(spec.value_dim) / 5, spec.norm_eps)
        conv, bias = self.random(spec.conv_width, spec.channels) / 2, self.random(len(rates))
        self.heads = DeltaWeights(conv, rates, bias.float(), norm)
        sm_count, stages = 1, 2
        if HAS_GPU:
            sm_count, stages = device.sm_count, 3 if device.capability[0] == 9 else 2
        self.kernels = CudaRecurrence(spec, LIMITS, device, step(spec, sms or sm_count), stages)
        self.twin = PlainRecurrence(spec)

    def random(self, *shape):
        """Drawn on the CPU, so that a GPU gets the same case as the emulator."""
        return torch.randn(shape).to(self.device.torch, self.dtype)

    def inputs(self, tokens):
        spec = self.spec
        qkv = self.random(tokens, spec.channels + spec.value_heads * (spec.value_dim + 2))
        qkv[:, -2 * spec.value_heads :] *= 3
        return qkv

    def states(self, rows):
        """NaN wherever a row has yet to write, and in the padding's slot. Logs differ in length."""
        shape = len(rows) + 1, self.spec.state_bytes(2, self.kernels.log_tokens)
        states = torch.full(shape, 255, dtype=torch.uint8, device=self.device.torch)
        for index, (start, _) in enumerate(rows):
            matrices, inputs = State.of(states[-1 - index], self.spec, self.dtype)
            if start:
                matrices.copy_(self.random(*matrices.shape) / 10)
                inputs[:start] = self.random(*inputs[:start].shape)
                for head, (count, decays, entries) in enumerate(self.logs(states[-1 - index])):
                    count[0] = logged = (start + 3 * head) % (len(entries) + 1)
                    decays[:logged] = (2 + self.random(logged)).sigmoid()
                    entries[:logged] = self.random(logged, 2, 128) / 5
        return states

    def logs(self, slot):
        """For each head, as in delta_slot.cuh: the count, the decays, and the keys and updates."""
        if self.kernels.log_tokens:
            words = slot[self.spec.state_bytes(2) :].view(torch.float32)
            for log in words.view(self.spec.value_heads, -1):
                yield log[:1].view(torch.int32), log[1:32], log[32:].view(-1, 2, 128)

    def flushed(self, states):
        """A copy as the twin would have it, with the logs in the matrices."""
        states = states.clone()
        for slot in states:
            matrices = State.of(slot, self.spec, self.dtype).matrices
            for matrix, (count, decays, entries) in zip(matrices, self.logs(slot), strict=False):
                for index in range(int(count)):
                    key, update = entries[index]
                    matrix.mul_(decays[index]).addr_(update.view(32, 4).T.flatten(), key)
                count.clamp_(max=0)
        return states

    def batch(self, kind, rows):
        starts, counts = np.array(rows, np.int32).reshape(-1, 2).T
        row, index = expand(counts)
        places = np.stack([row, starts[row] + index, len(rows) - row], axis=1)
        no_blocks = np.zeros(len(rows) + 1, np.int32)
        return Batch(kind, 0, counts, starts + counts, no_blocks, no_blocks[:0], places)

    def drafts(self, starts, width):
        """The host does not know their positions."""
        batch = self.batch(Kind.SPECULATIVE, [(start, width) for start in starts])
        places = self.device.tensor(batch.places.copy())
        batch.places[:, POSITION] += 3
        return replace(batch, counts=np.ones(batch.tokens, np.int32), width=width), places

    def mix(self, recurrence, qkv, places, states):
        gates, border = None, -2 * self.spec.value_heads
        if self.apart:
            qkv, gates = qkv[:, :border].contiguous(), qkv[:, border:].contiguous()
        return recurrence.mix(qkv, gates, self.heads, places, states)

    def exact(self, qkv, rows, states):
        """The twin's results before they are rounded. Two roundings can differ by a whole step."""
        results = []
        for index, run in enumerate(qkv.float().split(rows_sizes(rows))):
            state = State.of(states[-1 - index], self.spec, self.dtype)
            results.append(advance(self.spec, self.heads, run, rows[index][0], state))
        return torch.cat(results)

    def check(self, kind, rows, padded_to=None, spoil=lambda qkv: None):
        """With `padded_to`, through a graph that was captured on padding alone."""
        batch, states = self.batch(kind, rows), self.states(rows)
        tokens, expected_states = batch.tokens, self.flushed(states)
        qkv, outs = self.inputs(padded_to or tokens), []
        spoil(qkv)
        expected = self.exact(qkv[:tokens], rows, expected_states)

        def stage(batch):
            batch = batch.for_graph(padded_to, LIMITS.spare_row, 16) if padded_to else batch
            self.device.upload(places.view(-1), batch.places.ravel())
            self.kernels.prepare(batch)

        def launch():
            outs.append(self.mix(self.kernels, qkv, places, states))

        places, run = qkv.new_zeros(len(qkv), 3, dtype=torch.int32), launch
        if padded_to:
            stage(self.batch(kind, []))
            run = self.device.capture(launch)
        stage(batch)
        run()
        assert outs[-1][tokens:].isfinite().all()
        sound = np.array(
            [each.isfinite().all().item() for each in qkv[:tokens].split(rows_sizes(rows))]
        )
        wanted = self.device.tensor(np.flatnonzero(sound.repeat(batch.counts)))
        assert_rows_close(outs[-1][wanted], expected[wanted])
        self.assert_states(states, expected_states, len(rows) - np.flatnonzero(sound))

    def check_drafts(self, starts, width, accepted):
        batch, places = self.drafts(starts, width)
        states, qkv = self.states([(start, width) for start in starts]), self.inputs(batch.tokens)
        before, expected_states = states.clone(), self.flushed(states)
        counts, outs = self.device.tensor(np.array(accepted)), []
        self.twin.prepare(batch)
        expected = self.mix(self.twin, qkv, places, expected_states)
        self.twin.keep(self.heads, places, expected_states, counts)

        self.kernels.prepare(batch)
        mix = self.device.capture(lambda: outs.append(self.mix(self.kernels, qkv, places, states)))
        keep = self.device.capture(lambda: self.kernels.keep(self.heads, places, states, counts))
        states.copy_(before)
        mix()
        assert_rows_close(outs[-1], expected)
        if self.kernels.log_tokens:  # which it may have flushed
            begun = [len(starts) - index for index, start in enumerate(starts) if start]
            self.assert_states(states, self.flushed(before), begun)
        else:
            assert torch.equal(states, before)
        qkv.fill_(torch.nan)  # as a later graph may
        keep()
        self.assert_states(states, expected_states, range(1, len(states)))

    def assert_states(self, states, expected, slots):
        states = self.flushed(states)
        for slot in slots:
            assert all(count == 0 for count, _, _ in self.logs(states[slot])), "a count is garbage"
            ours, twins = (
                State.of(each[slot], self.spec, self.dtype) for each in (states, expected)
            )
            assert_rows_close(ours.matrices.flatten(1), twins.matrices.flatten(1), ROUNDING / 2)
            assert torch.equal(ours.inputs.view(torch.int16), twins.inputs.view(torch.int16))


def rows_sizes(rows):
    return [count for _, count in rows]


def nan_at(*tokens):
    return lambda qkv: qkv.index_fill_(0, qkv.new_tensor(tokens, dtype=torch.int64), torch.nan)


def watch_splits(case, monkeypatch):
    """Returns a function that gives the blocks for each head, of the scans launched so far."""
    scans = case.kernels._chunked._scans_by_split
    for scan in scans.values():
        monkeypatch.setattr(scan, "launch", Mock(wraps=scan.launch))
    return lambda: {split for split, scan in scans.items() if scan.launch.called}


@pytest.mark.parametrize("step", STEPS)
def test_decoding(device, step):
    rows = [(0, 1), (2, 1), (7, 1), (500, 1)]
    Case(device, NARROW, step).check(Kind.DECODE, rows, padded_to=6, spoil=nan_at(2))


@pytest.mark.parametrize("step", STEPS)
def test_short_runs_with_gates_apart(device, step):
    Case(device, NARROW, step, apart=True).check(Kind.SHARED, [(9, 2), (0, 2), (1, 5)])


@pytest.mark.parametrize("step", STEPS)
def test_only_accepted_drafts_enter_a_state(device, step):
    Case(device, NARROW, step, apart=True).check_drafts([1, 6, 11, 0], 3, accepted=[0, 2, 1, 0])


@pytest.mark.hopper
def test_runs_that_fill_a_log_or_outgrow_it(device):
    case = Case(device, NARROW, DeltaStep)
    case.check(Kind.SHARED, [(9, 8), (4, 9), (0, 8), (0, 9)])
    case.check_drafts([9, 17], 8, accepted=[7, 4])


@pytest.mark.hopper
def test_no_bit_depends_on_when_logs_are_flushed(device):
    case, tokens = Case(device, (1, 2, 128, 128, 4), DeltaStep), 16
    qkv = case.inputs(tokens + 7)

    def outcome(*steps):
        """Each step is its tokens, or its drafts' width and the tokens that stay."""
        states, results, start, flushes = case.states([(0, 0)]), [], 0, 0
        for step in steps:
            width, kept = step if isinstance(step, tuple) else (step, step)
            batch = case.batch(Kind.SHARED, [(start, width)])
            places, before = device.tensor(batch.places), states[1, :512].clone()
            if isinstance(step, tuple):
                batch, places = case.drafts([start], width)
            case.kernels.prepare(batch)
            results.append(
                case.mix(case.kernels, qkv[start : start + width], places, states)[:kept]
            )
            if isinstance(step, tuple):
                case.kernels.keep(case.heads, places, states, device.tensor(np.array([kept - 1])))
            flushes += not torch.equal(states[1, :512], before)
            start += kept
        assert start == tokens
        return torch.cat(results), states, flushes

    def last_state(states):
        """A run that outgrows the log leaves all of the state in the matrices."""
        batch = case.batch(Kind.SHARED, [(tokens, 9)])
        case.kernels.prepare(batch)
        case.mix(case.kernels, qkv[:9], device.tensor(batch.places), states)
        return states[1, : case.spec.state_bytes(2)]

    expected, states, _ = outcome(tokens)
    expected_state = last_state(states)
    for steps, expected_flushes in [([1] * tokens, 2), ([3, (4, 2), (8, 3), 1, (4, 4), 1, 2], 3)]:
        results, states, flushes = outcome(*steps)
        assert torch.equal(results, expected) and flushes == expected_flushes
        assert torch.equal(last_state(states), expected_state)


@pytest.mark.hopper
def test_more_runs_than_one_block_can_list(device):
    Case(device, NARROW, DeltaStep).check(Kind.DECODE, [(7, 1)], padded_to=140)


@pytest.mark.parametrize(
    ("sizes", "step", "dtype", "apart"),
    [
        (NARROW, GeneralStep, torch.bfloat16, False),
        (ODD, GeneralStep, torch.float16, True),
        pytest.param(NARROW, DeltaStep, torch.bfloat16, True, marks=pytest.mark.hopper),
    ],
)
def test_ragged_prompts(device, sizes, step, dtype, apart):
    rows = [(5, 1), (0, 17), (30, 20), (2, 129), (0, 2), (77, 64)]
    Case(device, sizes, step, dtype, apart).check(Kind.MIXED, rows, spoil=nan_at(18, 37))


@pytest.mark.parametrize(
    ("sizes", "step", "sms", "split"),
    [
        (ODD, GeneralStep, None, None),
        pytest.param(NARROW, DeltaStep, 15, 1, marks=pytest.mark.hopper),
        pytest.param(NARROW, DeltaStep, 16, 2, marks=pytest.mark.hopper),
        pytest.param(
            FULL_SIZES[1], DeltaStep, None, 1, marks=[pytest.mark.hopper, pytest.mark.needs_gpu]
        ),
    ],
)
def test_runs_leave_snapshots_on_their_way(device, monkeypatch, sizes, step, sms, split):
    case, rows = Case(device, sizes, step, sms=sms), [(5, 1), (3, 35), (0, 140)]
    splits = watch_splits(case, monkeypatch) if split else None
    # The snapshots go to the three slots after those of the rows.
    batch, states = case.batch(Kind.MIXED, rows), case.states([(0, 0)] * 3 + rows)
    batch = replace(batch, snapshots=((35, 4), (36 + 70, 6), (36 + 134, 5)))
    qkv, places = case.inputs(176), device.tensor(batch.places)
    expected_states = case.flushed(states)
    case.twin.prepare(batch)
    case.kernels.prepare(batch)
    expected = case.mix(case.twin, qkv, places, expected_states)
    assert_rows_close(case.mix(case.kernels, qkv, places, states), expected, 2 * ROUNDING)
    case.assert_states(states, expected_states, range(1, 7))
    assert not splits or splits() == {split}


@pytest.mark.hopper
@pytest.mark.parametrize(("padded_to", "split"), [(None, 2), (448, 1)])
def test_pairs_of_blocks_scan_a_few_prompts_outside_graphs(device, monkeypatch, padded_to, split):
    rows = [(5, 1), (0, 17), (30, 20), (2, 329), (77, 64)]
    case = Case(device, NARROW, DeltaStep, sms=35)
    splits = watch_splits(case, monkeypatch)
    case.check(Kind.MIXED, rows, padded_to, spoil=nan_at(18))
    assert splits() == {split}


@pytest.mark.hopper
def test_triton_takes_prompts_from_states_with_logs(device):
    """delta_step.cu covers two value heads, but delta_solve.cu does not."""
    case = Case(device, (1, 2, 128, 128, 4), DeltaStep)
    assert type(case.kernels._chunked) is Chunked
    case.check(Kind.MIXED, [(5, 1), (0, 17), (30, 20)])


def test_a_graph_takes_the_most_prompts_that_fit(device):
    rows = [(index, 17) for index in range(9)]
    Case(device, (1, 1, 16, 16, 4)).check(Kind.PREFILL, rows, padded_to=170)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("noise", "strength"), [(0, 20), (0.05, 20), (0.05, 0)])
def test_repeated_keys_cost_no_more_than_the_inputs_rounding(device, noise, strength, step):
    """The state then holds the keys' small differences, which magnify any rounding.

    So the yardstick is exact arithmetic on inputs that are off by one rounding to bfloat16, as a
    projection's are. Kernels with bfloat16 operands would be several times beyond it.
    """
    heads = 4 if step is DeltaStep else 2  # the fewest that delta_solve.cu takes
    case, rows = Case(device, (1, heads, 128, 128, 4), step), [(0, 4000 if HAS_GPU else 250)]
    case.heads.log_rates[1:] = -4
    batch, qkv = case.batch(Kind.PREFILL, rows), case.inputs(rows[0][1])
    # Queries repeat too, so that each reads what all those keys wrote.
    case.heads.conv[:, :128] = case.heads.conv[:, 128:256]
    qkv[:, :256] = qkv[0, :128].repeat(2) + noise * qkv[:, :256]
    qkv[:, -2 * heads : -heads] += strength
    steps = 2 ** (qkv.float().abs().log2().floor() - 7)
    unrounded = qkv + steps * (torch.rand(qkv.shape).to(qkv.device) - 0.5)

    def outcome(compute):
        """Each head's results, and the rows of its state."""
        results = compute(states := case.states(rows)).float().view(-1, heads, 128).transpose(0, 1)
        return results, State.of(states[1], case.spec, case.dtype).matrices

    case.kernels.prepare(batch)
    ours = outcome(partial(case.mix, case.kernels, qkv, device.tensor(batch.places)))
    yardstick = outcome(lambda states: case.exact(unrounded, rows, states).bfloat16())
    for exact, *others in zip(
        outcome(partial(case.exact, qkv, rows)), ours, yardstick, strict=True
    ):
        error, allowed = ((each - exact).norm(dim=2) / exact.norm(dim=2) for each in others)
        assert (error.mean(dim=1) <= 1.5 * allowed.mean(dim=1)).all()
        assert (error.amax(dim=1) <= 2 * allowed.amax(dim=1)).all()


@pytest.mark.parametrize("step", STEPS)
def test_slow_decays_count_behind_a_sudden_one(device, step):
    case = Case(device, (1, 4, 128, 128, 4) if step is DeltaStep else (1, 1, 32, 32, 4), step)
    case.heads.log_rates[-1] = 4

    def spoil(qkv):
        qkv[:, -1] -= 14
        qkv[::70, -1] = 30_000

    case.check(Kind.PREFILL, [(8, 200)], spoil=spoil)


def test_wide_heads_are_refused(device):
    with pytest.raises(StartupError, match="recurrent heads of 256 by 128"):
        Case(device, (1, 1, 256, 128, 4))


@pytest.mark.needs_gpu
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("sizes", FULL_SIZES, ids=["4b", "27b", "27b-rank"])
def test_full_sizes(device, sizes, step):
    case = Case(device, sizes, step)
    decoding = [(3 * index, 1) for index in range(70)]
    case.check(Kind.DECODE, [(9, 1)], padded_to=1)
    case.check(Kind.DECODE, decoding, padded_to=96, spoil=nan_at(5))
    case.check(Kind.SHARED, [*decoding[:9], (2100, 40), (3000, 3)], padded_to=64)
    case.check_drafts([1, 2, 50, 51], 8, accepted=[7, 0, 3, 1])
    prompts = [(0, 150), (64, 17), (1, 9), (700, 64)]
    case.check(Kind.MIXED, decoding[:20] + prompts, padded_to=384, spoil=nan_at(170))
    case.check(Kind.PREFILL, [(0, 1100), (5, 333)])
    case.check(Kind.PREFILL, [(index, 17 + 9 * index) for index in range(12)], padded_to=1024)


@pytest.mark.needs_gpu
def test_full_sizes_in_float16_with_gates_apart(device):
    case = Case(device, FULL_SIZES[0], dtype=torch.float16, apart=True)
    case.check(Kind.MIXED, [(4, 1), (0, 200), (9, 5)], padded_to=256)
    case.check_drafts([3, 8], 5, accepted=[4, 2])
