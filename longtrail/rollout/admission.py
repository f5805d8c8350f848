"""Let episodes start in order, and on each replica only as many as its cache will hold while they grow."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from statistics import fmean

import numpy as np

# A cache evicts what was used longest ago, so an episode that waits on a tool needs some room to spare.
USABLE_SHARE = 0.85
_REMEMBERED_EPISODES = 64


class Admission:
    """Place n is on replica n modulo their number."""

    def __init__(self, concurrency: int, caches: Sequence[float], context: int) -> None:
        """`caches` has the tokens that each replica holds, and is empty where that sets no limit."""
        self._caches = caches or [math.inf]
        count = len(self._caches)
        self._free = [deque(range(replica, concurrency, count)) for replica in range(count)]
        self._lengths: list[dict[int, int]] = [{} for _ in range(count)]
        self._longest: dict[int, int] = {}
        # Until some have ended, episodes are expected to fill their context.
        self._ended = deque([context] * _REMEMBERED_EPISODES, _REMEMBERED_EPISODES)
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[int]:
        # Waiters are served in order, so the batch that the learner needs next goes first.
        async with self._queue:
            while (replica := self._roomiest()) is None:
                self._changed.clear()
                await self._changed.wait()
            place = self._free[replica].popleft()
            self._lengths[replica][place] = self._longest[place] = 0
        try:
            yield place
        finally:
            del self._lengths[replica][place]
            if longest := self._longest.pop(place):
                self._ended.append(longest)
            self._free[replica].append(place)
            self._changed.set()

    def grew(self, place: int, tokens: int) -> None:
        self._lengths[place % len(self._caches)][place] = tokens
        self._longest[place] = max(self._longest[place], tokens)
        self._changed.set()

    def _roomiest(self) -> int | None:
        shares = {replica: self._share(replica) for replica, free in enumerate(self._free) if free}
        fitting = [replica for replica, share in shares.items() if share <= USABLE_SHARE]
        return min(fitting, key=lambda replica: (shares[replica], len(self._lengths[replica])), default=None)

    def _share(self, replica: int) -> float:
        """Of its cache, with one more episode. An idle replica takes any."""
        lengths, cache = self._lengths[replica], self._caches[replica]
        if not lengths or cache == math.inf:
            return 0
        return projected_peak([0, *lengths.values()], fmean(self._ended)) / cache


def projected_peak(lengths: Sequence[int], final: float) -> float:
    """The most tokens held at once, if all grow alike and end at `final`. Those past it stay as they are."""
    ordered = np.sort(lengths)
    growing = ordered[ordered < final]
    # As each ends, the shorter ones are still there.
    held = growing.cumsum() + (final - growing) * np.arange(1, len(growing) + 1)
    return float(held.max(initial=0) + ordered[len(growing) :].sum())
