"""What every form of weight matrix can do."""

import abc
import math
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float, Int


class Matrix(abc.ABC):
    """Stands for a float [outputs, inputs] matrix."""

    dtype: Any
    native_product: ClassVar[str]
    """The custom call that multiplies by it on a CPU, given its leaves."""
    split_units: ClassVar[tuple[int, int]]
    """A mesh may cut its outputs and its inputs at multiples of these."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def nbytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.tensors()))

    @abc.abstractmethod
    def multiply(self, x: Float[Array, "rows inputs"], dtype: str = "float32") -> Float[Array, "rows outputs"]:
        """`x @ matrix.T` in XLA operations, summed in float32. The result may be rounded to `dtype`."""

    @abc.abstractmethod
    def multiply_part(
        self, x: Float[Array, "rows inputs"], part: Int[Array, ""], count: int
    ) -> Float[Array, "rows outputs_of_part"]:
        """`multiply`, by one of `count` equal parts of the outputs. The others are not read."""

    @abc.abstractmethod
    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        """In float32. An id out of range gives the nearest row."""

    @abc.abstractmethod
    def partition(self, outputs: str | None, inputs: str | None) -> Any:
        """Partition specs, in the weight's own structure, that split each side over the named mesh axis."""

    @abc.abstractmethod
    def as_summand(self, count: int) -> Any:
        """The weight to multiply by when this is one of `count` slices of the inputs, whose products are added."""

    @abc.abstractmethod
    def padded_for(self, ways: int) -> Any:
        """The same weight. If it is stored in panels of outputs, it has the fewest of them that split so many ways."""

    @abc.abstractmethod
    def with_padding_as_outputs(self) -> Any:
        """A weight with an output of zero for each spare place in its panels."""

    @abc.abstractmethod
    def tensors(self) -> dict[str, Any]:
        """The arrays that a saved model holds, by what each adds to the weight's name."""
