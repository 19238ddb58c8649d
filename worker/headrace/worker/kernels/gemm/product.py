"""A matrix product of the model, with what is fused into it."""

import enum
from dataclasses import dataclass

from headrace.worker.base.packed import Packing


class Epilogue(enum.Enum):
    STORE = enum.auto()
    SWIGLU = enum.auto()
    ADD = enum.auto()
    LOGITS = enum.auto()


@dataclass(frozen=True)
class Product:
    name: str
    epilogue: Epilogue
    outputs: int
    inputs: int
    norm_eps: float
    bias: bool = False
    packing: Packing | None = None

    @property
    def defines(self) -> dict[str, int | float | str]:
        return {
            "EPILOGUE": self.epilogue.name,
            "INPUTS": self.inputs,
            "NORM_EPS": self.norm_eps,
            "BIAS": int(self.bias),
        }
