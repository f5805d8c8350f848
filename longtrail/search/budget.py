"""The cap on paid calls. The count is in the run folder, so that a restart does not renew it."""

import asyncio
from pathlib import Path

from filelock import FileLock

from longtrail.core.errors import LongtrailError
from longtrail.core.storage import read_json, write_json
from longtrail.search.batching import Batcher


class Budget:
    def __init__(self, path: Path, max_calls: int) -> None:
        self._path, self._max_calls = path, max_calls
        self._granted = Batcher[None, bool](lambda calls: asyncio.to_thread(self._take, len(calls)), 512)

    async def spend(self) -> None:
        """Count a request before it is sent, whether or not it will be billed."""
        if not await self._granted(None):
            raise LongtrailError(
                f"search.max_paid_calls: all {self._max_calls:,} are spent, by the count in {self._path}. "
                "Raise it and run the same command to go on"
            )

    def _take(self, wanted: int) -> list[bool]:
        try:
            with FileLock(self._path.with_name(f".{self._path.name}.lock")):
                spent = read_json(self._path)["calls"] if self._path.exists() else 0
                if (granted := min(wanted, self._max_calls - spent)) > 0:
                    write_json(self._path, {"calls": spent + granted})
        except OSError as error:
            raise LongtrailError(f"out: cannot count paid calls in {self._path}: {error}") from error
        return [call < granted for call in range(wanted)]
