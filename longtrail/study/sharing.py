"""Which stages two configs have in common, and whether they differ in anything that a stage reads."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from longtrail.core.config import Config
from longtrail.core.recipes import setting_keys
from longtrail.core.records import Json
from longtrail.core.storage import digest
from longtrail.pipeline.dependencies import is_within, recipe_stages, stage_settings, values_of

_QUESTIONS = ("corpus", "columns", "grpo.data", "eval.data", "eval.questions", "eval.skip")
_TRAINING_QUESTIONS = (*_QUESTIONS, "eval.every", "eval.dev_data", "eval.dev_questions")
# Stages know data by its content. Within one study a path stands for that.
_DATA = {
    "synth": ("corpus", "columns", "synth.source", "synth.exclude", "eval.data"),
    "teach": (*_QUESTIONS, "teach.data"),
    "sft": ("sft.data",),
    "filter": _TRAINING_QUESTIONS,
    "grpo": _TRAINING_QUESTIONS,
    "eval": (*_QUESTIONS, "model", "research.dev_data"),
}


def stage_keys(config: Config) -> dict[str, str]:
    """For each stage before evaluation, a name that holds all that it and the earlier ones read."""
    keys, key = {}, ""
    for stage in _stages(config)[:-1]:
        # Without defaults, so that a setting in a later version leaves the names as they are.
        own = {name: value for name, value in _read_by(config, stage).items() if value != _defaults()[name]}
        keys[stage] = key = digest([key, stage, own]).hex()[:12]
    return keys


def effective(config: Config) -> Json:
    """The settings that can change its score."""
    stages, unread = _stages(config), tuple(_unread(config))
    read = {key: value for stage in stages for key, value in _read_by(config, stage).items()}
    if config.policy.llm and "endpoint" in config.eval.models:
        read |= values_of(config, "policy.llm.model", "policy.llm.options")
    return {key: None if is_within(key, *unread) else read[key] for key in read} | {"stages": stages}


def evaluation(config: Config) -> Json:
    """What decides the questions, and how they are graded."""
    own = ("data", "questions", "skip", "runs", "protocol", "prompts", "enabled", "models")
    fixed = values_of(config, "seed", "columns", *(f"eval.{key}" for key in own))
    fixed["the judge"] = config.eval_judge and config.eval_judge.model_dump(include={"model", "options"})
    if config.eval.data:
        return fixed
    fixed |= values_of(config, "grpo.data")
    if config.grpo.data:
        return fixed
    vetting = _read_by(config, "teach") if config.teach.vet else {"teach.vet": False}
    return fixed | _read_by(config, "synth") | vetting


def changes(before: Json, after: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Between two configs' values, by dotted key."""
    for name, value in after.items():
        key = prefix + name
        if isinstance(value, dict) and isinstance(before[name], dict) and key not in setting_keys():
            yield from changes(before[name], value, f"{key}.")
        elif value != before[name]:
            yield key, value


def _stages(config: Config) -> list[str]:
    teach = config.teach
    teaches = teach.vet or (config.sft.enabled and config.sft.needs_teacher)
    asks_generated = not config.grpo.data and (
        config.grpo.enabled or not (config.eval.data and config.corpus)
    )
    generates = config.synth.enabled and (asks_generated or (teaches and (teach.vet or not teach.data)))
    return [*["synth"] * generates, *["teach"] * teaches, *recipe_stages(config)]


def _read_by(config: Config, stage: str) -> Json:
    return stage_settings(config, stage) | values_of(config, *_DATA[stage])


def _unread(config: Config) -> Iterator[str]:
    """Settings that others have switched off."""
    research, search, key_steps, sft = config.research, config.search, config.key_steps, config.sft
    replays = key_steps.replay_weight or any(stage.replay_weight for stage in sft.stages or ())
    switches = {
        ("research", "teach.ledger"): research.enabled,
        ("research.max_rounds", "research.auditor"): research.outer_loop,
        ("research.update_at",): research.updates,
        ("learner.lora_alpha",): config.learner.lora_rank,
        ("sft.epochs",): not sft.max_steps or sft.stages,
        ("grpo.epochs",): not config.grpo.max_steps,
        ("filter",): config.filter.enabled,
        ("teach.long_calls",): config.teach.short_share is not None,
        ("key_steps.rules", "key_steps.random"): replays or key_steps.bonus,
        ("reward.recall_judge",): config.reward.recall_weight or config.reward.function,
        ("search.bm25.keep",): search.bm25.enabled,
        ("search.embedder",): search.embedder.active,
        ("search.reranker",): search.reranker.active,
        ("search.snippet.llm",): search.snippet.enabled,
        ("eval.every", "eval.dev_data", "eval.dev_questions"): config.eval.every,
    }
    return (key for keys, is_on in switches.items() if not is_on for key in keys)


@cache
def _defaults() -> Json:
    return values_of(Config(out=Path("/"), model=""), *Config.model_fields)
