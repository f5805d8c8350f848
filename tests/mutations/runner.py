"""Put each known fault back into a copy of the source, and check that its test then fails."""

import argparse
import gc
import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.mutations.faults import MUTATIONS, ROOT

ENVIRONMENT = {
    # Cached bytecode could outlive a mutation, since it is matched by size and whole seconds.
    "PYTHONDONTWRITEBYTECODE": "1",
    # CUDA does not survive a fork.
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    # These are read on import, which here comes before conftest.py.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTEST_ADDOPTS": "-q --tb=short -W ignore::pytest.PytestAssertRewriteWarning",
    # As workers do, all share one smoke run. It is unmutated, so a test that only reads it catches nothing.
    "PYTEST_XDIST_WORKER": "mutations",
}
# Importing these takes longer than most tests, so each pytest is forked from a process that has them.
LIBRARIES = ("transformers.models.qwen3.modeling_qwen3", "trl.chat_template_utils", "peft", "openai")
LIBRARIES += ("aiohttp.web", "hypothesis.strategies")
COPIED = ("longtrail", "tests", "configs", "launch")
VERDICTS = {"failed": "caught", "passed": "SURVIVED"}


@dataclass
class Outcome:
    kind: str = "not run"
    """Or passed, skipped, failed (a check in the test), timed out, or crashed (any other exception)."""
    reason: str = ""
    seconds: float = 0


class Recorder:
    """A pytest plugin."""

    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_makereport(self, item, call):
        outcome = self.outcomes.setdefault(item.nodeid, Outcome())
        outcome.seconds += call.duration
        if call.excinfo and outcome.kind in ("not run", "passed"):
            outcome.kind, outcome.reason = classify(call.excinfo.value, call.when)
        elif call.when == "call":
            outcome.kind = "passed"


def classify(error, phase):
    # Hypothesis reports distinct failures together.
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    message, frame = str(error).partition("\n")[0], traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, pytest.skip.Exception):
        return "skipped", message
    if phase == "call" and isinstance(error, pytest.fail.Exception):
        return "timed out" if message.startswith("Timeout") else "failed", message
    in_a_test = Path(frame.filename).is_relative_to(Path.cwd() / "tests")
    if phase == "call" and isinstance(error, AssertionError) and in_a_test:
        return "failed", frame.line
    return "crashed", f"{type(error).__name__} in {phase}: {message}"


def run_tests(copy, tests, *options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        outcomes = child.submit(_run_in_fork, copy, tests, options).result()
    return {test: outcomes.get(test, Outcome()) for test in tests}


def _run_in_fork(copy, tests, options):
    os.chdir(copy)
    sys.path[:] = [str(copy), *(path for path in sys.path if Path(path) != ROOT)]
    recorder = Recorder()
    with (copy / "pytest.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        pytest.main([f"--basetemp={copy.parent / 'pytest'}", *options, *tests], [recorder])
        sys.stdout.flush()
    for name in ("longtrail", "tests.support"):
        require_the_copy(copy, importlib.util.find_spec(name).origin)
    return recorder.outcomes


def require_the_copy(copy, imported):
    if not Path(imported).is_relative_to(copy):
        raise RuntimeError(f"{imported} was imported in place of the copy in {copy}")


def make_copy(copy):
    for name in COPIED:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    # Ahead of an editable install, for the commands and ranks that tests start.
    os.environ["PYTHONPATH"] = str(copy)
    where = [sys.executable, "-c", "import longtrail; print(longtrail.__file__)"]
    require_the_copy(copy, subprocess.check_output(where, cwd=copy.parent, text=True).strip())


def try_mutation(copy, mutation, unmutated):
    """The verdict, and the outcome that it rests on."""
    path, options = copy / "longtrail" / mutation.file, []
    if mutation.hangs:
        # Of the whole file, since another of its tests may have paid for the fixtures that they share.
        usual = sum(o.seconds for test, o in unmutated.items() if test.startswith(mutation.test_file))
        options.append(f"--timeout={round(2 * usual + 15)}")
    original = path.read_text()
    path.write_text(mutation.applied_to(original))
    try:
        outcome = run_tests(copy, [mutation.node], *options)[mutation.node]
    finally:
        path.write_text(original)
    kind = "failed" if mutation.hangs and outcome.kind == "timed out" else outcome.kind
    return VERDICTS.get(kind, kind.upper()), outcome


def chosen_mutations():
    parser = argparse.ArgumentParser("python -m tests.mutations", description=__doc__)
    parser.add_argument(
        "numbers", nargs="*", type=int, metavar="NUMBER", help="from faults.py (default: all)"
    )
    numbers = parser.parse_args().numbers
    if unknown := set(numbers) - {mutation.number for mutation in MUTATIONS}:
        parser.error(f"no fault has the number {min(unknown)}")
    mutations = [mutation for mutation in MUTATIONS if mutation.number in numbers or not numbers]
    if stale := [f"{m.number} ({m.name}): {problem}" for m in mutations if (problem := m.problem())]:
        sys.exit("\n".join(stale))
    return mutations


def run_unmutated(copy, mutations):
    # Sorted, so that a module's fixtures start once.
    tests = sorted({mutation.node for mutation in mutations})
    print(f"Running {len(tests)} tests on the source as it is", flush=True)
    outcomes = run_tests(copy, tests)
    if bad := [f"{o.kind}: {test} {o.reason}" for test, o in outcomes.items() if o.kind != "passed"]:
        sys.exit("\n".join([(copy / "pytest.log").read_text(), "These must pass first:", *bad]))
    return outcomes


def main():
    mutations, started, table = chosen_mutations(), time.monotonic(), []
    os.environ |= ENVIRONMENT
    sys.dont_write_bytecode = True
    with TemporaryDirectory() as folder:
        make_copy(copy := Path(folder).resolve() / "copy")
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(copy / ".hypothesis")
        for library in LIBRARIES:
            importlib.import_module(library)
        # Or each fork's collector would walk, and so copy, all of them.
        gc.freeze()
        unmutated = run_unmutated(copy, mutations)
        for count, mutation in enumerate(mutations, 1):
            print(f"[{count}/{len(mutations)}] {mutation.name}: ", end="", flush=True)
            verdict, outcome = try_mutation(copy, mutation, unmutated)
            print(f"{verdict} in {outcome.seconds:.0f} s. {outcome.reason[:120]}", flush=True)
            table.append((mutation, verdict))
    width = max(len(mutation.name) for mutation in mutations)
    print(f"\nNo. {'Fault':{width}}  {'Verdict':9}  Test")
    for mutation, verdict in table:
        print(f"{mutation.number:3} {mutation.name:{width}}  {verdict:9}  {mutation.node}")
    caught = sum(verdict == "caught" for _, verdict in table)
    print(f"\n{caught} of {len(table)} caught in {time.monotonic() - started:.0f} s")
    return int(caught < len(table))
