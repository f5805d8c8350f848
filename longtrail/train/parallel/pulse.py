"""Ranks check on each other, since one that freezes or loses its host closes no connection."""

import os
import re
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from longtrail.core.terminal import say
from longtrail.train.parallel.ranks import Ranks

LEFT_ALONE = os.EX_TEMPFAIL
"""The status of a rank that ends because another is gone."""
BEAT_SECONDS = 1
# The others wait longer than the first rank, which alone knows who is missing.
_HEAD_START_SECONDS = 5


@contextmanager
def keeping_pulse(ranks: Ranks, patience: float) -> Iterator[None]:
    """Until the block ends, this process exits when another rank dies or is silent for `patience` seconds.

    Its thread may be left in a barrier, so the process must then end with `os._exit`.
    """
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=patience + _HEAD_START_SECONDS))
    ended = threading.Event()
    threading.Thread(target=_beat, args=(ranks, group, patience, ended), name="pulse", daemon=True).start()
    try:
        yield
    except Exception:
        # If it only follows from another rank's death, the pulse says so first.
        time.sleep(2 * BEAT_SECONDS)
        traceback.print_exc()
        os._exit(1)
    ended.set()
    ranks.from_all(None)


def _beat(ranks: Ranks, group: Any, patience: float, ended: threading.Event) -> None:
    try:
        while not ended.wait(BEAT_SECONDS):
            dist.monitored_barrier(group, timedelta(seconds=patience))
    except RuntimeError as error:
        if not ended.is_set():
            named = None if ranks.rank else re.search(r"Rank (\d+) failed", str(error))
            say(f"learner rank {ranks.rank} ends, since rank {named[1] if named else 0} no longer answers")
            os._exit(LEFT_ALONE)
