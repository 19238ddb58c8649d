"""The seam: all that the decoder and the sampler need from a backend."""

from typing import Protocol

from msgspec.structs import replace
from torch import Tensor

from headrace.worker.base.batch import KEEP_ALL, Batch, Windows, cache_index
from headrace.worker.model.specs import AttentionSpec
from headrace.worker.model.weights import (
    DeltaWeights,
    ExpertsWeights,
    HeadWeights,
    Linear,
    MlpWeights,
    Norm,
    PostNorm,
)


class Ops(Protocol):
    """The decoder's steps, cut where kernels fuse. Activations are [tokens, features]."""

    def embed(
        self, embedding: Tensor, scale: float, table: Tensor, places: Tensor, out: Tensor
    ) -> None:
        """Looks up the token at each place of the token table."""

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor: ...

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor: ...

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None: ...

    def mlp_add(self, x: Tensor, mlp: MlpWeights, residual: Tensor) -> None:
        """`residual` may be `x`."""

    def experts_add(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, residual: Tensor
    ) -> None:
        """`residual` may be `x`. Padding, which is told by its place, need not get any expert."""

    def norm_add(self, updates: list[Tensor], post_norm: PostNorm, residual: Tensor) -> None:
        """Leaves zeros in the updates, ready for the next to be added to."""

    def tap(self, states: Tensor, out: Tensor) -> None:
        """Copies a layer's result for a draft head. `out` is some columns of a wider matrix."""

    def join(self, embedded: Tensor, states: Tensor, norms: list[Norm]) -> Tensor:
        """An MTP head's input: both side by side. `states` get the second norm, then the third."""

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        """Returns float32."""

    # backends/plain/sampling.py defines what these four compute.

    def mask(self, logits: Tensor, masks: Tensor, mask_of_draw: Tensor) -> None: ...

    def penalize(self, logits: Tensor, draws: Tensor, settings: Tensor, table: Tensor) -> None: ...

    def draw(
        self, logits: Tensor, draws: Tensor, filtered: bool, table: Tensor, out: Tensor
    ) -> Tensor | None: ...

    def logprobs(
        self,
        logits: Tensor,
        draws: Tensor,
        settings: Tensor,
        drawn: Tensor,
        out: Tensor,
        scores: Tensor | None = None,
        cutoffs: Tensor | None = None,
    ) -> None: ...


class Attention(Protocol):
    # Cascade attention pays if it saves reading this many tokens. None: it is not implemented.
    least_shared_saving: int | None
    # It takes a speculative batch's positions from `places`. Otherwise there may be no slack.
    follows_places: bool
    # It multiplies slots past a history's end by 0, so a NaN left there would spread.
    reads_unwritten_slots: bool

    def prepare(self, batch: Batch) -> None:
        """Plans the step's attention. It runs once a step, outside the graph."""

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        """Norms and rotates Q and K, stores K and V, and attends. May overwrite `qkv`.

        `kv` is one layer's pool: [blocks, 2, kv_heads, block_size, head_dim].
        """

    def store(self, keys_values: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> None:
        """As `attend`, but it stops once K and V are stored, and needs no `prepare`.

        It takes only their columns of `qkv`, which may be a view.
        """


class Recurrence(Protocol):
    """A layer's `states` are uint8 [slots, state_bytes]. Only a backend knows what is in a slot.

    Between steps a slot holds exactly its row's confirmed tokens, so it can be copied anywhere. A
    run that starts at position 0 ignores what its slot held. Padding has slot 0, may leave anything
    there, and must get finite results.
    """

    log_tokens: int  # A slot needs room to log so many, which its matrices do not yet have.

    def prepare(self, batch: Batch) -> None:
        """Once a step, outside the graph. The batch has no blocks, and a place's SLOT is a state's.

        It has the plan's own runs, and the `kind` and `graphed` of attention's batch. So a SHARED
        batch may have runs of up to 64 tokens, and up to `max_running` tokens in all. Only in a
        SPECULATIVE one does a row have several runs: `width` of them, one token each. Only one with
        chunks has `snapshots`, which `mix` then writes.
        """

    def mix(
        self, qkv: Tensor, gates: Tensor | None, heads: DeltaWeights, places: Tensor, states: Tensor
    ) -> Tensor:
        """Returns [tokens, value_heads * value_dim]. Without `gates`, they are the end of `qkv`.

        In a speculative batch it takes positions from `places`, and no token enters a state.
        """

    def keep(self, heads: DeltaWeights, places: Tensor, states: Tensor, accepted: Tensor) -> None:
        """After a speculative `mix`, and in a later graph: each row's first token and its accepted
        drafts enter its state. `accepted` is int64 [rows].
        """


class Mixers(dict[AttentionSpec, Attention]):
    """One for each distinct spec. A step may use only what all of them can do."""

    recurrence: Recurrence | None = None

    def prepare(self, batches: list[Batch], windows: Windows = KEEP_ALL) -> None:
        """Gives each the batch of its own cache. That of the states is the last."""
        if self.recurrence:
            self.recurrence.prepare(batches[-1])
        for spec, each in self.items():
            batch = batches[cache_index(windows, spec.window)]
            each.prepare(replace(batch, shared=()) if spec.window and batch.shared else batch)

    @property
    def least_shared_saving(self) -> int | None:
        """Those with a window take no part in sharing: each run sees other tokens of a prefix."""
        savings = [each.least_shared_saving for spec, each in self.items() if not spec.window]
        return None if None in savings or not savings else max(each or 0 for each in savings)

    @property
    def follow_places(self) -> bool:
        return all(each.follows_places for each in self.values())
