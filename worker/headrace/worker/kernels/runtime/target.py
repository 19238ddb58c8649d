"""What a kernel may use of a card."""

from typing import NamedTuple

# Two such blocks fit a multiprocessor: one that is running, and one of the next kernel.
HALF_SM_BYTES = 113 << 10


class Target(NamedTuple):
    architecture: str  # as NVRTC names it
    shared_bytes: int  # the most that a block can have
    dependent_launch: bool = False  # PDL
    bulk_copies: bool = False  # TMA
    clusters: bool = False
    contracts: bool = True  # the compiler may fuse a multiply and an add, wherever it likes

    @property
    def defines(self) -> dict[str, int]:
        return {
            "HAS_DEPENDENT_LAUNCH": int(self.dependent_launch),
            "HAS_BULK_COPIES": int(self.bulk_copies),
            "HAS_CLUSTERS": int(self.clusters),
        }

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == HOPPER.architecture


HOPPER = Target("sm_90a", 227 << 10, dependent_launch=True, bulk_copies=True, clusters=True)
# Each operation rounds as the source says, so all specializations of a kernel give the same bits.
STRICT_HOPPER = HOPPER._replace(contracts=False)


def portable(capability: tuple[int, int]) -> Target:
    """Ampere's instructions and Ada's shared memory, so that every card runs the same code."""
    major, minor = capability
    return Target(f"sm_{major}{minor}", 99 << 10)
