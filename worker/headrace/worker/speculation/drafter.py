"""What the verifier and the cost model need from a source of drafts."""

from torch import Tensor

from headrace.wire.plan import Plan


class Drafter:
    """Writes drafts into the token table behind each row's last token, in one of three hooks.

    This one writes none, and serves a worker whose only drafts are forced tokens.
    """

    needs_positions = False  # the true ones, on the host
    keeps_kv = False  # then it needs them after a step that took other drafts, to catch up
    uses_places = False  # it drafts in `on_places`

    # For the cost model:
    pass_bytes = 0  # the weights that one of its passes reads
    pass_layers = 0
    upkeep_bytes = 0  # the weights with which a head makes KV of the verified tokens
    key_bytes = 0.0  # the KV that a pass reads for each token of a history
    one_pass = False  # for all of a step's drafts; otherwise each takes one
    prior = 0.75  # how often a draft is right, until a request has shown its own rate

    @property
    def is_model(self) -> bool:
        """A head is one too. N-grams then stand by, for the steps in which they promise more."""
        return self.pass_layers > 0

    def capture_all(self) -> None:
        """Its own graphs, if it has any."""

    def before_step(self, plan: Plan) -> bool:
        """Sees every plan. False if it cannot draft yet: what the table holds then stands in."""
        return True

    def on_places(self, plan: Plan, rows: int, width: int) -> None:
        """Outside any graph, once the step's places are staged and true. `rows` are padded."""

    def capture_on_places(self, rows: int, width: int) -> None:
        """The graphs of `on_places`, for a step of padding that has been staged."""

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        """`places` is [rows, 1 + drafts, PLACE_FIELDS]."""

    def inside_accept(self, places: Tensor, accepted: Tensor) -> None:
        """Ends a speculative step's last graph. `accepted` counts each row's drafts that held."""
