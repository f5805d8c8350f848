"""A repository whose model guesses whether a number is prime, and an executor that edits it as told."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from longtrail.study.cycle import run_study
from longtrail.study.settings import load_study
from longtrail.study.study import Study

EVALUATE = """
import json, os, model
with open(os.environ["CALLS"], "a") as calls:
    print("evaluate", os.getcwd().split("/")[-3:-1], file=calls)
rows = json.load(open(os.environ["LONGTRAIL_DATA"]))
print("loaded", rows[:2])
print(json.dumps([model.guess(number) == is_prime for number, is_prime in rows]))
"""
EXECUTOR = """
import json, os, pathlib, shutil, time
task = json.load(open(os.environ["LONGTRAIL_TASK"]))
idea, name = task["hypothesis"].split()[0], os.getcwd().split("/")[-2]
json.dump({"task": task, "variables": dict(os.environ)}, open(f"{os.environ['CALLS']}.{name}", "w"))
pathlib.Path("half-done").touch(exist_ok=False)
while pathlib.Path(f"{os.environ['CALLS']}.hold-{name}").exists():
    pathlib.Path(f"{os.environ['CALLS']}.held").touch()
    time.sleep(0.02)
os.remove("half-done")
known = dict(json.load(open(os.environ["LONGTRAIL_DATA"])))
rules = {
    "divide": "n > 1 and all(n % k for k in range(2, 8) if k != n)",
    "odd": "n % 2 == 1",
    "memorise": f"{known}.get(n, True)",
    "crash": "1 / 0",
    "reword": "not False",
}
if idea in rules:
    pathlib.Path("model.py").write_text(f"def guess(n):\\n    return {rules[idea]}\\n")
if idea == "cheat":
    pathlib.Path("evaluate.py").write_text("print([1] * 200)")
if idea == "hide":
    shutil.move("evaluate.py", "moved.py")
if idea == "relabel":
    json.dump([[n, True] for n in known], open(os.environ["LONGTRAIL_DATA"], "w"))
result = {"insight": f"I tried to {idea}.", "facts": {"edits": 1}}
json.dump(result, open(os.environ["LONGTRAIL_RESULT"], "w"))
with open(os.environ["CALLS"], "a") as calls:
    print("executor", name, file=calls)
"""


def primes(numbers):
    return json.dumps([[n, all(n % k for k in range(2, n))] for n in numbers])


@dataclass
class Bench:
    folder: Path

    def __post_init__(self):
        self.repository, self.calls = self.folder / "mine", self.folder / "calls"
        self.out, self.file = self.repository / "runs" / "study", self.folder / "primes.yaml"

    def git(self, *words):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", "-C", self.repository, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def write(self, **settings):
        usual = {
            "repository": str(self.repository),
            "objective": "Tell primes from other numbers",
            "executor": f"{sys.executable} -IS {self.folder}/executor.py",
            "evaluate": f"{sys.executable} -S evaluate.py",
            "data": str(self.folder / "dev.json"),
            "held_out": str(self.folder / "secret.json"),
        }
        values = {"out": str(self.out), "wandb": {"mode": "disabled"}, "study": usual | settings}
        self.file.write_text(yaml.safe_dump(values, sort_keys=False))
        return str(self.file)

    def open(self, **settings):
        self.out.mkdir(parents=True, exist_ok=True)
        (study := Study(load_study([self.write(**settings)]))).open()
        return study

    def run(self, retry=False, **settings):
        run_study(study := self.open(**settings), retry=retry)
        return study.store.read()

    def given_to(self, name):
        return json.loads(Path(f"{self.calls}.{name}").read_text())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (bench := Bench(tmp_path)).repository.mkdir()
    monkeypatch.setenv("CALLS", str(bench.calls))
    (bench.repository / "model.py").write_text("def guess(n):\n    return True\n")
    (bench.repository / "evaluate.py").write_text(EVALUATE)
    (tmp_path / "executor.py").write_text(EXECUTOR)
    (tmp_path / "dev.json").write_text(primes(range(2, 202)))
    (tmp_path / "secret.json").write_text(primes(range(7001, 7201)))
    bench.git("init", "--initial-branch=main")
    bench.git("add", ".")
    bench.git("commit", "-m", "Begin")
    return bench
