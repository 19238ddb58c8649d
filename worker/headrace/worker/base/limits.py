"""The sizes that a worker is built for."""

from dataclasses import dataclass

from headrace.wire.arithmetic import ceil_div


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The settings that size static buffers, with every default decided."""

    max_model_len: int
    max_running: int  # rows in a step; with speculation each draft counts as one
    max_batch_tokens: int
    block_size: int

    @property
    def blocks_per_row(self) -> int:
        return ceil_div(self.max_model_len, self.block_size)
