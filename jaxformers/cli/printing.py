"""Showing generated text in a terminal, and writing records."""

from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jaxformers.cli.file_options import note

if TYPE_CHECKING:
    from jaxformers.runners.generation import Generation


class Streamed:
    """A stream's pieces, and once they have all been read, whether the text was cut."""

    def __init__(self, stream: "Generator[str, None, Generation]") -> None:
        self._stream, self.is_cut = stream, False

    def __iter__(self) -> Iterator[str]:
        result = yield from self._stream
        self.is_cut = result.finish_reason == "length"


def note_cut(count: int) -> None:
    if count:
        texts = "The text was" if count == 1 else f"{count} texts were"
        note(f"Note: {texts} cut at the length limit, which is --max-new-tokens within the model's window.")


def write_records(output: str | None, results: Iterable[dict[str, Any]]) -> None:
    from jaxformers.records.outputs import open_writer

    with open_writer(output) as writer:
        for result in results:
            writer.write(result)
