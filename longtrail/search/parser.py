"""Read a web page's text in another process, which is killed if the page hangs it or fills its memory."""

import asyncio
import os
import resource
from pathlib import Path

from anyio import BrokenWorkerProcess, to_process

from longtrail.core.errors import PageError
from longtrail.core.records import Page

_SECONDS = 45
_MEMORY_BYTES = 2**31
_UNREADABLE = "its text could not be read"


class Parser:
    def __init__(self) -> None:
        # The time limit starts once a worker is free.
        self._workers = asyncio.Semaphore(min(len(os.sched_getaffinity(0)), 16))

    async def read(self, url: str, body: bytes, kind: str, charset: str | None) -> Page:
        try:
            async with self._workers, asyncio.timeout(_SECONDS):
                return await to_process.run_sync(_read, url, body, kind, charset, cancellable=True)
        except (TimeoutError, BrokenWorkerProcess) as error:
            raise PageError(_UNREADABLE, lasting=False) from error


def _read(url: str, body: bytes, kind: str, charset: str | None) -> Page:
    from longtrail.data.documents import read_document

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + _MEMORY_BYTES, hard))
    try:
        return read_document(url, body, kind, charset)
    except PageError:
        raise
    except Exception as error:
        # The web's pages can break a parser in any way, and none may stop a run.
        raise PageError(_UNREADABLE, lasting=False) from error
