"""The steps, episodes and paid calls that each stage is expected to take."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from longtrail.core.config import Config, SftStage, TrainingConfig
from longtrail.data.files import content_hash
from longtrail.data.questions import read_questions
from longtrail.data.reading import raw_records
from longtrail.pipeline.inputs import Inputs
from longtrail.train.schedule import planned_examples

# InfoAgent's counts, for data that are not given yet.
_TRAJECTORIES, _QUESTIONS, _EVAL_QUESTIONS, _TOOL_CALLS = 14_000, 5_700, 570, 20


@dataclass(frozen=True)
class Work:
    steps: int
    samples: int
    episodes: int


def stage_work(config: Config, stage: str) -> Work:
    """As if the filter kept every question, and every group had an advantage."""
    if stage == "sft":
        return _sft_work(config)
    count = _example_count(config, stage)
    if stage == "filter":
        return Work(0, 0, count * config.filter.tries)
    if stage == "eval":
        usual = 1 + config.sft.enabled + config.grpo.enabled * (1 + bool(config.eval.every))
        return Work(0, 0, count * config.eval.runs * (len(config.eval.models) or usual))
    steps, questions = _steps_and_examples(count, config.grpo)
    evaluations = math.ceil(steps / config.eval.every) + 1 if config.eval.every else 0
    trained = questions * config.grpo.group_size
    return Work(steps, trained, trained + evaluations * config.eval.dev_questions * config.eval.runs)


def _sft_work(config: Config) -> Work:
    stages = []
    for stage in config.sft.stages or [SftStage()]:
        own = sum(_record_count(path, content_hash(path)) for path in stage.data)
        stages.append(_steps_and_examples(own or _example_count(config, "sft"), config.sft.in_stage(stage)))
    return Work(sum(steps for steps, _ in stages), sum(examples for _, examples in stages), 0)


def _steps_and_examples(count: int, training: TrainingConfig) -> tuple[int, int]:
    examples = planned_examples(count, training)
    return math.ceil(examples / max(min(training.batch_size, count), 1)), examples


def paid_calls(config: Config, work: Work) -> dict[str, int]:
    """What a search provider and a judge would bill: with no cache hit and no exact answer."""
    return {"tool_calls": work.episodes * tool_calls(config), "verdicts": work.episodes}


def tool_calls(config: Config) -> int:
    """In one episode."""
    return min(_TOOL_CALLS, config.agent.max_turns - 1)


@cache
def _record_count(path: Path, content: str) -> int:
    """The search for a plan that fits asks many times."""
    return sum(1 for _ in raw_records(path))


def _example_count(config: Config, stage: str) -> int:
    synth, inputs = config.synth, Inputs(config)
    generated = synth.split(synth.count)
    if stage == "sft":
        if config.sft.data:
            return _record_count(config.sft.data, content_hash(config.sft.data))
        if config.teach.data:
            return len(read_questions(config.teach.data, None, config.columns)) * config.teach.keep
        return generated["sft"] if synth.enabled else _TRAJECTORIES
    if stage == "eval":
        if config.eval.data or config.grpo.data:
            return len(inputs.eval_questions)
        count = generated["eval"] if synth.enabled else _EVAL_QUESTIONS
        return min(count, config.eval.questions or count)
    if config.grpo.data:
        return len(inputs.training_questions)
    return generated["grpo"] if synth.enabled else _QUESTIONS
