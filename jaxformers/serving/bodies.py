"""Reading a request's JSON. A field is followed, known to be harmless, or refused by name."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from jaxformers.serving.refusals import Refusal

T = TypeVar("T")

# Without `fail_fast`, a list of a million wrong items makes a million errors.
Several = Annotated[list[T], Field(min_length=1, fail_fast=True)]
TokenIds = Several[Annotated[int, Field(ge=0, lt=2**31)]]
Listed = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1, lt=2**31)]

_MOST_FAULTS = 100


class Body(BaseModel):
    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, extra="allow", json_schema_extra={"additionalProperties": False}
    )

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Fields that change no answer, whatever they hold."""
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that we cannot follow, with the values that ask for nothing. So does null, in any field."""

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.harmless and value not in self.neutral.get(name, ()):
                raise unsupported(name[:100])
        return self


def unsupported(name: str, reason: str = "Leave it out.") -> Refusal:
    return Refusal(400, f"`{name}` is not supported. {reason}", field=name, code="unsupported_parameter")


def described(faults: Sequence[Any]) -> Refusal:
    """From pydantic's list of what is wrong with a body."""
    if len(faults) > _MOST_FAULTS:
        return Refusal(400, f"The body has {len(faults)} faults. /openapi.json describes what it may hold.")
    # Each member of a union reports a fault. The one that got furthest is the likeliest to have been meant.
    places = [[str(part)[:100] for part in fault["loc"] if _is_field(part)] for fault in faults]
    place = max(places, key=len)
    reasons = dict.fromkeys(fault["msg"][:300] for fault, at in zip(faults, places, strict=True) if at == place)
    where = f"`{'.'.join(place)}`" if place else "The body"
    return Refusal(400, f"{where}: {'; or '.join(reasons)}.", field=place[0] if place else None)


def _is_field(part: int | str) -> bool:
    """pydantic also puts the names of a union's members in a fault's place."""
    return isinstance(part, int) or ("[" not in part and part not in ("str", "int") and not part[:1].isupper())


def as_list(inputs: str | list[Any]) -> list[Any]:
    """One text, or one list of ids, becomes a list of one."""
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
