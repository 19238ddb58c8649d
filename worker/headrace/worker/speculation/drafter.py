"""What the verifier and the cost model need from a source of drafts."""

from torch import Tensor

from headrace.wire.plan import Plan


class Drafter:
    """Writes drafts into the token table behind each row's last token, in either of two hooks.

    This one writes none, and serves a worker whose only drafts are forced tokens.
    """

    needs_positions = False  # the true ones, on the host
    keeps_kv = False  # then it needs them after a step that took other drafts, to catch up

    # For the cost model:
    pass_bytes = 0  # the weights that one of its passes reads
    pass_layers = 0
    one_pass = False  # for all of a step's drafts; otherwise each takes one
    prior = 0.75  # how often a draft is right, until a request has shown its own rate

    def capture_all(self) -> None:
        """Its own graphs, if it has any."""

    def before_step(self, plan: Plan) -> bool:
        """Sees every plan. False if it cannot draft yet: what the table holds then stands in."""
        return True

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        """`places` is [rows, 1 + drafts, PLACE_FIELDS]."""

    def inside_accept(self, places: Tensor, accepted: Tensor) -> None:
        """Ends a speculative step's last graph. `accepted` counts each row's drafts that held."""

    def after_step(self, plan: Plan, width: int) -> None:
        """Follows every step's launches, while its states and places are still there.

        `width` is the tokens of each row in a speculative step, and 0 in any other. The table then
        holds the drawn tokens, and no longer the drafts.
        """
