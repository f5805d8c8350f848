"""A persistent cache in which identical concurrent calls run once."""

import asyncio
import json
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from jiter import from_json

from longtrail.core.storage import digest
from longtrail.core.terminal import say
from longtrail.search.batching import Batcher
from longtrail.search.stores import Entry, Record, Store

T = TypeVar("T")
Key = Sequence[Any]
"""JSON, whose first item is the level."""
_PERISHABLE = {"engine", "page", "search", "browse"}
_CHEAP_TO_REMAKE = {"robots", "page", "vector", "score"}
_MEMORY_BYTES = 128 * 2**20
_ENTRY_BYTES = 300
_REST_SECONDS = 10


@dataclass(frozen=True)
class Provisional(Generic[T]):
    """Made while something was failing. It is stored as already expired, so only a frozen run reads it."""

    value: T


class Cache:
    """Values are JSON. A call that raises is not stored, and a store that fails is a miss."""

    def __init__(self, store: Store, max_days: float | None = None) -> None:
        self.counts: Counter[str] = Counter()
        """What the tool has done, for metrics."""
        self._store, self._max_seconds = store, max_days * 86400 if max_days else math.inf
        self._memory: LRUCache[bytes, Entry] = LRUCache(_MEMORY_BYTES, lambda e: len(e.value) + _ENTRY_BYTES)
        self._thread, self._rests_until = ThreadPoolExecutor(1, "cache"), 0.0
        self._read = Batcher[bytes, Entry | None](lambda keys: self._try(store.read, keys), 512)
        self._write = Batcher[Record, None](lambda records: self._try(store.write, records), 512)
        self._running: dict[bytes, asyncio.Task[bytes]] = {}

    async def get(self, key: Key, compute: Callable[[], Awaitable[T | Provisional[T]]]) -> T:
        level, name = key[0], digest(key)
        self.counts[f"{level}_calls"] += 1
        if (entry := self._memory.get(name)) and self._is_fresh(level, entry):
            text = entry.value
        else:
            if name not in self._running:
                self._running[name] = asyncio.create_task(self._load_or_compute(level, name, compute))
                # Its callers may all have left before it fails.
                self._running[name].add_done_callback(lambda task: task.cancelled() or task.exception())
            # Shielded, so that one caller's deadline does not cancel the call for the others.
            text = await asyncio.shield(self._running[name])
        value: T = json.loads(text)
        return value

    async def peek(self, key: Key, any_age: bool = False) -> Any:
        """The stored value. It raises KeyError if there is none."""
        name = digest(key)
        entry = self._memory.get(name) or await self._stored(name)
        if not entry or not (any_age or self._is_fresh(key[0], entry)):
            raise KeyError(key[0])
        return json.loads(entry.value)

    async def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def close(self) -> None:
        self._thread.shutdown()
        self._store.close()

    def _is_fresh(self, level: str, entry: Entry) -> bool:
        limit = self._max_seconds if level in _PERISHABLE else math.inf
        return entry.stored > 0 and time.time() - entry.stored < limit

    def _remember(self, name: bytes, entry: Entry) -> Entry:
        if len(entry.value) < _MEMORY_BYTES / 8:
            self._memory[name] = entry
        return entry

    async def _stored(self, name: bytes) -> Entry | None:
        """A torn entry is a miss."""
        if entry := await self._read(name):
            with suppress(ValueError, TypeError):
                from_json(entry.value)
                return self._remember(name, Entry(entry.value, float(entry.stored)))
        return None

    async def _load_or_compute(self, level: str, name: bytes, compute: Callable[[], Awaitable[Any]]) -> bytes:
        try:
            if (entry := await self._stored(name)) and self._is_fresh(level, entry):
                return entry.value
            self.counts[f"{level}_misses"] += 1
            value, stored = await compute(), time.time()
            if isinstance(value, Provisional):
                value, stored = value.value, 0
            entry = Entry(json.dumps(value, ensure_ascii=False).encode(errors="replace"), stored)
            self._remember(name, entry)
            await self._write(Record(name, entry, level not in _CHEAP_TO_REMAKE))
            return entry.value
        finally:
            del self._running[name]

    async def _try(self, operation: Callable[[list[Any]], Any], items: list[Any]) -> list[Any]:
        if time.monotonic() >= self._rests_until:
            try:
                results = await asyncio.get_running_loop().run_in_executor(self._thread, operation, items)
            except self._store.failures as error:
                self.counts["cache_failures"] += 1
                if not self._rests_until:
                    say(f"search.cache: {error}\nCalls go on, and are kept only in memory until it answers")
                self._rests_until = time.monotonic() + _REST_SECONDS
            else:
                if results is not None:
                    return list(results)
                # Only a write shows that all is well: a full disk can still be read.
                self._rests_until = 0
        return [None] * len(items)
