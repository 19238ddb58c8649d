"""A matrix product of the model, with what is fused into it."""

import enum
from dataclasses import dataclass

from headrace.worker.base.packed import Packing


class Epilogue(enum.Enum):
    """What becomes of the sums. All but ADD also apply RMSNorm to the inputs first."""

    STORE = enum.auto()
    SWIGLU = enum.auto()
    ADD = enum.auto()  # to the residual
    LOGITS = enum.auto()  # stored in float32


@dataclass(frozen=True)
class Product:
    name: str
    epilogue: Epilogue
    outputs: int
    inputs: int
    norm_eps: float = 0.0
    bias: bool = False
    packing: Packing | None = None
    scale: float = 1.0  # multiplies the result of ADD or LOGITS, in float32
    stacked: tuple[int, ...] = ()  # the outputs of each matrix, if several are merged

    def weight_bytes(self, dense_itemsize: int) -> int:
        if self.packing:
            return self.packing.bytes(self.outputs, self.inputs)
        return self.outputs * self.inputs * dense_itemsize

    @property
    def defines(self) -> dict[str, int | float | str]:
        """For product.cuh."""
        return {
            "EPILOGUE": self.epilogue.name,
            "INPUTS": self.inputs,
            "NORM_EPS": self.norm_eps,
            "BIAS": int(self.bias),
            "OUT_SCALE": self.scale,
        }
