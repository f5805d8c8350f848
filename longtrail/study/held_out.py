"""The questions on which the gate measures a recipe."""

from longtrail.core.config import Config
from longtrail.core.errors import LongtrailError
from longtrail.core.recipes import overlaid
from longtrail.core.records import Json
from longtrail.data.questions import read_questions
from longtrail.study.settings import StudyConfig


def gate_settings(config: Config, study: StudyConfig) -> Json:
    """They make `eval` ask the held-out questions, and tell wandb nothing."""
    quiet: Json = {"wandb.mode": "disabled", "eval.questions": None}
    if study.held_out != "rest":
        return quiet | {"eval.data": [str(study.held_out)], "eval.skip": 0, "teach.vet": False}
    if not config.eval.questions:
        raise LongtrailError("study.held_out: `rest` means the questions past eval.questions, so set that")
    return quiet | {"eval.skip": config.eval.skip + config.eval.questions}


def check_apart(config: Config, study: StudyConfig) -> None:
    """Generated splits have no question in common, so only files are read."""
    from longtrail.pipeline.inputs import Inputs

    gate, inputs = overlaid(config, values=gate_settings(config, study)), Inputs(config)
    if not (gate.eval.data or gate.grpo.data):
        if config.synth.split(config.synth.count)["eval"] <= gate.eval.skip:
            raise LongtrailError(
                "study.held_out: eval.questions leaves no rest. Lower it, or raise synth.count"
            )
        return
    held_out = {question.text for question in Inputs(gate).eval_questions}
    seen = {
        "eval.data": inputs.eval_questions if config.eval.data or config.grpo.data else [],
        "grpo.data": [*inputs.training_questions, *inputs.dev_questions] if config.grpo.data else [],
        "teach.data": read_questions(config.teach.data, None, config.columns) if config.teach.data else [],
    }
    for key, questions in seen.items():
        if count := len(held_out & {question.text for question in questions}):
            raise LongtrailError(f"study.held_out: the arms would meet {count:,} of its questions in {key}")
