"""Who holds which page of the cache. It knows pages only by their numbers."""

import collections
from collections.abc import Iterable


class PageAllocator:
    """A page that nobody holds is free, or is kept for its contents until the room is needed.

    A page takes memory once it has been used. So those that were used are handed out again before any other, and
    beyond `enough` pages, even kept ones are. Each page that was given up too soon, and had to be computed again,
    raises that number, up to `most_kept`. So memory goes to prefixes only for callers who come back to them.
    """

    def __init__(self, count: int, enough: int, most_kept: int = 0) -> None:
        self.count, self.enough = count, min(enough, count)
        self.most_kept = min(max(most_kept, enough), count)
        self.touched = 0
        """The pages below this number have been used."""
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._kept: collections.OrderedDict[int, None] = collections.OrderedDict()
        """Least recently held first."""
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._given_up: collections.OrderedDict[bytes, bool] = collections.OrderedDict()

    @property
    def held(self) -> int:
        return len(self._holders)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._kept and self.touched >= self.enough:
            page, _ = self._kept.popitem(last=False)
            self._given_up[self._hashes[page]] = True
            if len(self._given_up) > self.most_kept:
                self._given_up.popitem(last=False)
            self._forget(page)
        elif self.touched < self.count:
            page, self.touched = self.touched, self.touched + 1
        else:
            raise MemoryError("Every page of the cache is held.")
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page >= 0:
                self._kept.pop(page, None)
                self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: list[int], *, keep: bool = True) -> None:
        """From the last on, so that a prefix outlasts what followed it."""
        for page in reversed(pages):
            if page < 0:
                continue
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if keep and page in self._hashes:
                self._kept[page] = None
            else:
                self._forget(page)
                self._free.append(page)

    def discard(self, contents: Iterable[bytes]) -> None:
        """Free the kept pages that have those contents."""
        for page in map(self.find, contents):
            if page is not None and page in self._kept:
                self.share([page])
                self.release([page], keep=False)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def is_registered(self, page: int) -> bool:
        return page in self._hashes

    def register(self, page: int, content: bytes) -> None:
        """Let others find a page by the hash of its `content`. It must never be written again."""
        if self._given_up.pop(content, False):
            self.enough = min(max(self.enough, self.touched) + 1, self.most_kept)
        if content not in self._by_hash and page not in self._hashes:
            self._by_hash[content], self._hashes[page] = page, content

    def find(self, content: bytes) -> int | None:
        return self._by_hash.get(content)

    def _forget(self, page: int) -> None:
        if page in self._hashes:
            del self._by_hash[self._hashes.pop(page)]
