"""Under torchrun, deepspeed or accelerate, every process is a rank, and the first starts the driver."""

import os
import signal
import sys
from multiprocessing import Pipe
from typing import NoReturn

from longtrail.core import stopping
from longtrail.core.config import Config
from longtrail.core.errors import LongtrailError
from longtrail.core.imports import heavy_imports
from longtrail.core.processes import Child, ending
from longtrail.core.terminal import say

RANKS_VARIABLE = "LONGTRAIL_RANKS"
"""In the driver, the descriptor that leads to the first rank."""


def is_launched() -> bool:
    launched = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    if not launched and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise LongtrailError("WORLD_SIZE is set, but not by torchrun, deepspeed or accelerate launch")
    return launched


def serve_as_rank(config: Config) -> NoReturn:
    """Every rank exits with the driver's status."""
    driver, connection = None, None
    if os.environ["RANK"] == "0":
        connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", "longtrail", *sys.argv[1:]]
            driver = Child(command, {RANKS_VARIABLE: str(theirs.fileno())}, pass_fds=[theirs.fileno()])
    # Imported only now, so that the driver loads at the same time.
    with heavy_imports():
        from longtrail.pipeline.rank import Rank
        from longtrail.train.parallel.pulse import keeping_pulse
        from longtrail.train.parallel.ranks import Ranks

    def pass_on(sign: int, _: object) -> None:
        # A rank outlasts the signal, since the driver may want a checkpoint from it.
        stopping.request()
        if driver:
            driver.send_signal(sign)

    ranks = Ranks.join()
    for sign in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(sign, pass_on)
    with keeping_pulse(ranks, config.patience_seconds):
        Rank(ranks, str(config.policy.host or "")).serve(connection)
        status = ranks.from_first(driver.wait() if driver else 0)
    if status < 0 and driver:
        say(f"error: the driver {ending(status)}")
    sys.stdout.flush()
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    # A rank that the driver started.
    with heavy_imports():
        from longtrail.pipeline.rank import main

    main(*sys.argv[1:])
