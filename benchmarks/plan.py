"""`longtrail plan` beside the peak memory of `longtrail sft`: python -m benchmarks.plan TRAJECTORIES"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from benchmarks.small_qwen3 import save_small_qwen3

# Layers, width, tokens in a row, and settings. None was used to choose the plan's constants.
CASES = [
    (10, 384, 5120, ["precision=fp32", "learner.activation_gb=0.5"]),
    (5, 1152, 3072, ["learner.lora_rank=16"]),
    (6, 640, 4096, ["parallel.sft_ranks=2", "parallel.strategy=zero3"]),
]
LONGTRAIL = [sys.executable, "-m", "longtrail"]
Data = Annotated[Path, typer.Argument(help="Trajectories of 8,192 tokens or more, so that rows are full.")]


def measure(data: Path, layers: int, width: int, tokens: int, settings: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        save_small_qwen3(model := Path(folder, "model"), layers=layers, width=width)
        recipe = ["smoke", f"model={model}", f"out={folder}/run", "wandb.mode=disabled", *settings]
        recipe += [f"sft.data={data}", "sft.batch_size=2", "sft.max_steps=2", "key_steps.replay_weight=0"]
        recipe += [f"sft.max_tokens={tokens}", f"learner.row_tokens={tokens}"]
        plan = json.loads(subprocess.check_output([*LONGTRAIL, "plan", *recipe, "--json"]))["stages"]["sft"]
        _, status, usage = os.wait4(subprocess.Popen([*LONGTRAIL, "sft", *recipe]).pid, 0)
        if status:
            raise typer.Exit(1)
        if not torch.cuda.is_available():
            return plan["learner_gb"], usage.ru_maxrss / 2**20
        # CUDA's figure counts tensors alone.
        last_step = json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])
        return plan["learner_gb"] - plan["learner_gb_by_use"]["runtime"], last_step["peak_memory_gb"]


def main(data: Data) -> None:
    # The other benchmarks' huge pages are not what a user's run gets.
    del os.environ["THP_MEM_ALLOC_ENABLE"]
    results = [measure(data, *case) for case in CASES]
    table = Table("layers", "width", "tokens", "settings", "planned GB", "measured GB", "error", box=None)
    for (*shape, settings), (planned, peak) in zip(CASES, results, strict=True):
        figures = (f"{planned:.2f}", f"{peak:.2f}", f"{planned / peak - 1:+.0%}")
        table.add_row(*map(str, shape), " ".join(settings), *figures)
    Console(width=140).print(table)
    planned, peak = max(results, key=lambda pair: abs(pair[0] / pair[1] - 1))
    print(
        json.dumps({"ours": planned, "peer": peak, "ratio": planned / peak, "unit": "GB in the worst case"})
    )


if __name__ == "__main__":
    typer.run(main)
