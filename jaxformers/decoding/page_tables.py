"""Keeping sequences' page tables: what they need, what they can share, and what they give back."""

import array
import hashlib
from collections.abc import Callable

from jaxformers.decoding.page_allocator import PageAllocator
from jaxformers.decoding.requests import Features, Request, Sequence, State
from jaxformers.decoding.state_slots import StateSlots


class PageTables:
    def __init__(
        self,
        allocator: PageAllocator,
        size: int,
        window: int | None,
        longest_chunk: int,
        states: StateSlots | None = None,
        horizon: Callable[[int, int], int] = lambda prompt_length, length: 0,
    ) -> None:
        """A page holds `size` tokens. With a `window`, no layer sees further back than that."""
        self.allocator, self._size, self._window, self._longest_chunk = allocator, size, window, longest_chunk
        self.states, self.horizon = states, horizon
        self._kept_sources: dict[Features, list[bytes]] = {}

    def entries(self, request: Request, sequence: Sequence, length: int) -> int:
        """In the tables of a sequence of that length and of its source."""
        return max(self._pages_for(length), len(sequence.pages)) + len(request.source_pages)

    def peak_pages(self, request: Request, length: int) -> int:
        """The most pages that a request holds on its way to `length` tokens."""
        beams, pages = request.job.options.num_beams, self._pages_for(length - 1)
        source, common = self._pages_for(len(request.source)), len(request.prompt) // self._size
        if beams > 1:
            return source + common + beams * (pages - common) + 1
        return source + min(pages, self._most_at_once(request))

    def needed(self, request: Request) -> int:
        """No fewer than the further pages that it takes to compute the tokens that the request has now."""
        needed = self._pages_for(len(request.source)) - len(request.source_pages)
        for sequence in request.sequences:
            if sequence.computed < sequence.length:
                missing = max(self._pages_for(sequence.length) - len(sequence.pages), 0)
                needed += min(missing, self._most_at_once(request)) + self._must_copy_on_write(sequence)
        return needed

    def allocate_slots(self, request: Request, sequence: Sequence, end: int) -> list[tuple[int, int]]:
        """Give room to a sequence's tokens up to `end`. Returns the page, if any, to copy first, and where to."""
        copies, pages = [], sequence.pages
        if self._must_copy_on_write(sequence):
            copies.append((pages[-1], self.allocator.allocate()))
            self.allocator.release(pages[-1:])
            pages[-1] = copies[0][1]
        self.grow(sequence, end)
        # A step writes before it attends, so even a later chunk of this step can share what this one fills.
        # The page before may have been filled by several steps in one call, or by a token that was awaited.
        for number in range(max(sequence.computed // self._size - 1, 0), min(end, len(sequence.tokens)) // self._size):
            if pages[number] >= 0 and (content := self._hash(request, sequence, number)):
                self.allocator.register(pages[number], content)
        if self.states is not None:
            lengths = [one for one in self._worth_saving(request, sequence) if sequence.computed < one <= end]
            hashes = {length: self._hash(request, sequence, length // self._size - 1) for length in lengths}
            self.states.advance(sequence, end, {length: content for length, content in hashes.items() if content})
        sequence.computed = end
        return copies

    def grow(self, sequence: Sequence, length: int) -> None:
        while len(sequence.pages) * self._size < length:
            sequence.pages.append(self.allocator.allocate())

    def reuse_prefix(self, request: Request, sequence: Sequence) -> None:
        """Skip the pages that another sequence has computed, short of the first token whose logits are wanted."""
        found = {}
        for number in range(sequence.computed // self._size, request.first_sampled(sequence) // self._size):
            page = self.allocator.find(self._hash(request, sequence, number))
            if page is None:
                break
            found[number] = page
        if self.states is not None and found:
            sequence.state.shared_length = (max(found) + 1) * self._size
            saved = {number: self.states.allocator.find(sequence.hashes[number]) for number in found}
            last, slot = max(((number, slot) for number, slot in saved.items() if slot is not None), default=(-1, -1))
            found = {number: page for number, page in found.items() if number <= last}
            if found:
                self.states.take(sequence, slot)
        for number, page in found.items():
            self.allocator.share([page])
            self.allocator.release(sequence.pages[number:])
            sequence.pages[number:], sequence.computed = [page], (number + 1) * self._size
            self.slide(sequence)

    def awaits_state(self, sequence: Sequence) -> bool:
        """Whether the planned step saves the state that this sequence would next compute its way to."""
        length = sequence.state.shared_length
        if self.states is None or length <= sequence.computed:
            return False
        return self.states.is_coming(sequence.hashes[length // self._size - 1])

    def follow_horizon(self, request: Request, sequence: Sequence) -> None:
        """A text whose earlier keys would now be turned otherwise is computed again."""
        horizon = self.horizon(len(request.prompt), sequence.length)
        if horizon != sequence.horizon:
            self._give_back(sequence)
            sequence.horizon, sequence.hashes = horizon, []

    def slide(self, sequence: Sequence) -> None:
        """Give back the pages that the window has left. Only between steps, when no planned token needs them."""
        number = self._pages_behind(sequence.computed) - 1
        while number >= 0 and sequence.pages[number] >= 0:
            self.allocator.release([sequence.pages[number]])
            sequence.pages[number], number = -1, number - 1

    def place_source(self, request: Request) -> bool:
        """Give a source its pages, or those that hold it already. Returns whether it must be encoded."""
        for features in [features for features in self._kept_sources if not features.is_wanted]:
            self.allocator.discard(self._kept_sources.pop(features))
        source = request.source
        if isinstance(source, Features):
            whole = source.key
        else:
            whole = _digest(_salt(request) + array.array("i", source).tobytes())
        contents = [whole + str(number).encode() for number in range(self._pages_for(len(source)))]
        found = [page for page in map(self.allocator.find, contents) if page is not None]
        if len(found) == len(contents) and request.job.editor is None:
            self.allocator.share(found)
            request.source_pages = found
            return False
        if isinstance(source, Features):
            self.allocator.discard(contents)  # Whatever is left of it.
            self._kept_sources[source] = contents
        request.source_pages = [self.allocator.allocate() for _ in contents]
        for page, content in zip(request.source_pages, contents, strict=True):
            if request.job.editor is None:
                self.allocator.register(page, content)
        return True

    def fork(self, beams: list[Sequence], parents: list[Sequence]) -> None:
        """`beams` give way to a child of each of `parents`, which has a copy of its parent's table."""
        for beam in beams:
            for _ in range(parents.count(beam) - 1):
                self.allocator.share(beam.pages)
                if self.states is not None:
                    self.states.allocator.share([beam.state.slot])
            if beam not in parents:
                self._give_back(beam)

    def adopt(self, beams: list[Sequence], table: list[int]) -> None:
        """Beams have forked within one call, and these are now their tables, end to end."""
        size, before = len(beams[0].pages), [beam.pages for beam in beams]
        for number, beam in enumerate(beams):
            beam.pages = table[number * size : (number + 1) * size]
            self.allocator.share(beam.pages)
        for pages in before:
            self.allocator.release(pages)

    def free(self, request: Request) -> None:
        self.allocator.release(request.source_pages, keep=isinstance(request.source, Features))
        request.source_pages = []
        for sequence in request.sequences:
            self._give_back(sequence)

    def _give_back(self, sequence: Sequence) -> None:
        self.allocator.release(sequence.pages)
        if self.states is not None:
            self.states.allocator.release([sequence.state.slot])
        sequence.pages, sequence.computed, sequence.state = [], 0, State()

    def _worth_saving(self, request: Request, sequence: Sequence) -> tuple[int, int]:
        """The lengths at which another text may take up this one's state."""
        return sequence.state.shared_length, request.first_sampled(sequence) // self._size * self._size

    def _hash(self, request: Request, sequence: Sequence, number: int) -> bytes:
        """Of a full page, or nothing if it is no other request's business."""
        job, size, hashes = request.job, self._size, sequence.hashes
        is_of_one_beam = job.options.num_beams > 1 and (number + 1) * size > len(request.prompt)
        if request.source or job.editor is not None or is_of_one_beam:
            return b""
        for start in range(len(hashes) * size, (number + 1) * size, size):
            before = hashes[-1] if hashes else _salt(request) + sequence.horizon.to_bytes(4)
            hashes.append(_digest(before + sequence.tokens[start : start + size].tobytes()))
        return hashes[number]

    def _must_copy_on_write(self, sequence: Sequence) -> bool:
        return sequence.computed % self._size > 0 and self.allocator.is_shared(sequence.pages[-1])

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _pages_behind(self, index: int) -> int:
        return 0 if self._window is None else max(index - self._window + 1, 0) // self._size

    def _most_at_once(self, request: Request) -> int:
        if self._window is None:
            return self._pages_for(request.limit)
        chunk = self._longest_chunk if request.job.editor is None else len(request.prompt)
        return self._pages_for(self._window + chunk) + 1


def _salt(request: Request) -> bytes:
    """It ends in a way that no page's hash does, so that no salt can pose as another's prefix."""
    return _digest(request.job.cache_salt.encode(errors="surrogatepass")) + b"salt"


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
