"""What an update means for a draft head. Its drafts are verified, so it cannot change an answer."""

from headrace.worker.base.device import Device
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.draft_head_config import MTP_ROOT
from headrace.worker.loading.draft_heads import fill_head, fill_small_heads, has_mtp
from headrace.worker.loading.inventory import Inventory, refuse_any
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.draft_heads import DraftHeadSpec, DraftHeadWeights


class UpdatedHead:
    def __init__(self, head: Decoder, served_from: Checkpoint | None) -> None:
        assert isinstance(head.spec, DraftHeadSpec) and isinstance(head.weights, DraftHeadWeights)
        self._spec, self._weights = head.spec, head.weights
        self._inventory = Inventory(head.weights, head.spec, served_from)

    def check(self, update: Checkpoint) -> None:
        if self._is_in(update):
            refuse_any(update, self._inventory.check(update, self._spec))

    def fill(self, update: Checkpoint, device: Device) -> None:
        """After the model's weights, since it holds rounded copies of the output head."""
        if self._is_in(update):
            fill_head(update, self._spec, self._weights, device)
        fill_small_heads(self._spec, self._weights)

    def _is_in(self, update: Checkpoint) -> bool:
        """Only MTP's head can be, and transformers leaves that out."""
        return self._spec.root == MTP_ROOT and has_mtp(update)
