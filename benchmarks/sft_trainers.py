"""Longtrail's learner and TRL's SFTTrainer, on the same ids and labels."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.loss.loss_utils import ForCausalLMLoss
from trl import SFTConfig, SFTTrainer

from benchmarks.harness import Figures
from longtrail.core.config import LearnerConfig
from longtrail.core.hardware import compute_dtype
from longtrail.train.learner import Learner
from longtrail.train.losses import sft_objective
from longtrail.train.samples import Sample

LEARNING_RATE = 2e-5
Batches = list[list[Sample]]


def ours(model: Path, batches: Batches, config: LearnerConfig) -> Figures:
    learner, ends, steps = Learner(model, config, compute_dtype("auto")), [], []
    for batch in batches:
        steps.append(learner.step(batch, sft_objective, LEARNING_RATE))
        ends.append(_now())
    return _figures(batches, ends, steps[-1]["loss"])


def peer(
    model: Path, batches: Batches, micro_batch: int, plain_head: bool = False, **settings: Any
) -> Figures:
    ends = []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            ends.append(_now())

    def plain_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
        return ForCausalLMLoss(outputs.logits, labels, outputs.logits.shape[-1], num_items_in_batch)

    arguments = SFTConfig(
        output_dir=str(model / "peer"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(batches[0]) // micro_batch,
        max_steps=len(batches),
        train_sampling_strategy="sequential",
        max_length=None,
        **peer_training_settings(LEARNING_RATE) | settings,
    )
    trainer = SFTTrainer(
        str(model),
        arguments,
        train_dataset=Dataset.from_list([_labelled(sample) for batch in batches for sample in batch]),
        compute_loss_func=plain_loss if plain_head else None,
        callbacks=[Clock()],
    )
    trainer.train()
    return _figures(batches, ends[: len(batches)], trainer.state.log_history[len(batches) - 1]["loss"])


def peer_training_settings(learning_rate: float) -> dict[str, Any]:
    """Our optimizer and precision, with nothing recomputed, saved or reported."""
    return {
        "learning_rate": learning_rate,
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "optim": "adamw_torch_fused",
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": compute_dtype("auto") == torch.bfloat16,
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _labelled(sample: Sample) -> dict[str, list[int]]:
    labels = np.full(len(sample.ids), -100)
    labels[sample.trained] = sample.ids[sample.trained]
    return {"input_ids": sample.ids.tolist(), "labels": labels.tolist()}


def _figures(batches: Batches, ends: list[float], loss: float) -> Figures:
    """The first step warms up, and is not timed."""
    tokens = sum(len(sample.ids) for batch in batches[1:] for sample in batch)
    return {"speed": tokens / (ends[-1] - ends[0]), "last loss": loss}
