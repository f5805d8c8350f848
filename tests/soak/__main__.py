"""python -m tests.soak faults|endurance --help"""

import random
import signal
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from longtrail.core.terminal import progress, say
from tests.soak.faults import FAULTS
from tests.soak.rig import Rig
from tests.soak.trial import LIMIT_SECONDS, audit, strike
from tests.support import assert_ended, curve, longtrail

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_MOST_GROWTH = {"MB": 1.05, "files": 1.2, "threads": 1.2, "seconds": 1.2}


@contextmanager
def _rig(**options):
    with tempfile.TemporaryDirectory() as scratch:
        longtrail("sft", "smoke", f"out={scratch}/cold", "wandb.mode=disabled")
        with Rig(Path(scratch, "cold"), Path(scratch), **options) as rig:
            yield rig


@app.command()
def faults(
    count: int = 52,
    seed: int = 0,
    only: Annotated[list[str] | None, typer.Option(help="A fault's name. May be repeated.")] = None,
    disks: Annotated[bool, typer.Option(help="Mount small disks to fill, which needs root.")] = True,
):
    """Every fault once, and then some again, in an order and at moments that the seed decides."""
    rng, kinds = random.Random(seed), [FAULTS[name] for name in only or FAULTS]
    kinds = [fault for fault in kinds if disks or not fault.needs_disks]
    waiting = kinds + rng.choices(kinds, k=0 if only else max(count - len(kinds), 0))
    rng.shuffle(waiting)
    table, failed = Table("fault", "outcome", "seconds", box=None), 0
    with _rig(small_disks=disks) as rig:
        while waiting:
            is_at_rest = not rig.is_running and len(rig.saved) > 1
            fault = next((f for f in waiting if f.at_rest == is_at_rest), waiting[0])
            if fault.at_rest and not is_at_rest:
                strike(rig, FAULTS["driver terminated"])
            waiting.remove(fault)
            time.sleep(rng.uniform(0, 2))
            try:
                seconds = strike(rig, fault)
                assert seconds < LIMIT_SECONDS or not fault.cause, f"it took {seconds:.0f} s"
                outcome = "ended, with its cause" if fault.cause else "recovered"
            except Exception as error:
                say(f"{fault.name}: {error!r}"[-3000:].replace("\\n", "\n"))
                seconds, outcome, failed = 0, "FAILED", failed + 1
                rig.mend()
            table.add_row(fault.name, outcome, f"{seconds:.0f}")
            say(f"{fault.name}: {outcome} in {seconds:.0f} s, at step {rig.step}. {len(waiting)} to go")
        if rig.is_running:
            strike(rig, FAULTS["driver terminated"])
        Console().print(table)
        print("{} episodes have their true reward and results, and {} were left out".format(*audit(rig)))
    print(f"{table.row_count} faults, {failed} failed")
    raise typer.Exit(bool(failed))


@app.command()
def endurance(steps: int = 2000):
    """One unbroken run. Its second tenth, when all is warm, is compared with its last."""
    samples = {}
    with _rig(steps=steps) as rig, progress("steps", steps) as bar:
        rig.start()
        for step in range(1, steps):
            rig.until(lambda step=step: rig.step >= step, 300)
            assert rig.is_running, rig.run.output()
            bar.advance()
            if step % 10 == 5:
                for role, process in rig.processes().items():
                    figures = (process.memory_info().rss / 2**20, process.num_fds(), process.num_threads())
                    for unit, figure in zip(_MOST_GROWTH, figures, strict=False):
                        samples.setdefault((role, unit), []).append(figure)
        assert rig.run.wait(300) == 0, rig.run.output()
        assert_ended(rig.family)
        audit(rig)
        samples["a step", "seconds"] = curve(rig.out, "grpo", "seconds/step")
    table, failed = Table("", "", "second tenth", "sixth", "last", "", box=None), False
    for (role, unit), figures in sorted(samples.items()):
        tenth = len(figures) // 10
        early, middle, late = (median(figures[n * tenth :][:tenth]) for n in (1, 5, 9))
        failed |= (grew := late > _MOST_GROWTH[unit] * early)
        table.add_row(role, unit, *(f"{figure:.4g}" for figure in (early, middle, late)), "GREW" * grew)
    Console().print(table)
    raise typer.Exit(failed)


# So that it tidies up, and its runs heed Ctrl-C, in the background too.
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.default_int_handler)
app()
