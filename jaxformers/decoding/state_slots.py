"""The states of recurrent layers. A sequence has one slot of them, which sums up all that it has computed.

Unlike keys and values, a state cannot be cut back to fewer tokens. So one is saved wherever it may be needed again:
where a prompt's last full page ends, where it parts from another prompt, and after each token of a draft.
"""

from jaxformers.decoding.page_allocator import PageAllocator
from jaxformers.decoding.requests import Sequence, State


class StateSlots:
    def __init__(self, allocator: PageAllocator) -> None:
        self.allocator = allocator
        self.most_sequences = allocator.count * 2 // 5
        """In a step, each may read one slot and write another. The rest are for what is saved."""
        self._spare = 0
        self._held_for_step: list[int] = []
        self._coming: dict[bytes, int] = {}
        """What the planned step saves, by the hash of the text before it."""

    def end_step(self) -> None:
        for content, slot in self._coming.items():
            self.allocator.register(slot, content)
        self.allocator.release(self._held_for_step)
        self._held_for_step, self._coming = [], {}

    def begin_step(self, sequences: int) -> None:
        self._spare = self.allocator.count - 2 * sequences

    def is_coming(self, content: bytes) -> bool:
        return content in self._coming

    def advance(self, sequence: Sequence, end: int, to_save: dict[int, bytes]) -> None:
        """Plan a sequence's tokens up to `end`. `to_save` has the hash of its text at some lengths."""
        allocator, state = self.allocator, sequence.state
        state.read = state.slot
        if state.slot < 0 or allocator.is_shared(state.slot) or allocator.is_registered(state.slot):
            self._held_for_step.append(state.slot)
            state.slot = allocator.allocate()
        state.written = {end - 1: state.slot}
        for length, content in to_save.items():
            if self._spare > 0 and allocator.find(content) is None and content not in self._coming:
                if length == end:
                    allocator.share([state.slot])
                    self._held_for_step.append(state.slot)
                else:
                    self._save(state, length - 1)
                self._coming[content] = state.written[length - 1]

    def has_room(self, count: int) -> bool:
        return count <= self._spare

    def save_each(self, sequence: Sequence, end: int) -> None:
        """For the tokens of a draft, which follow the planned ones up to `end`."""
        for index in range(sequence.computed, end):
            self._save(sequence.state, index)

    def roll_back(self, sequence: Sequence) -> None:
        """After a draft, to the state after the tokens that now count as computed."""
        self.take(sequence, sequence.state.written[sequence.computed - 1])

    def take(self, sequence: Sequence, slot: int) -> None:
        self.allocator.share([slot])
        self.allocator.release([sequence.state.slot])
        sequence.state.slot = slot

    def _save(self, state: State, index: int) -> None:
        state.written[index] = self.allocator.allocate()
        self._held_for_step.append(state.written[index])
        self._spare -= 1
