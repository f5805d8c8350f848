"""Longtrail's GRPO and TRL's, from one cold start, with the same questions, prompts, tool and limits."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

from benchmarks.harness import Figures
from benchmarks.sft_trainers import peer_training_settings
from longtrail.core.chat import Chat
from longtrail.core.config import Config
from longtrail.core.hardware import compute_dtype
from longtrail.core.markup import extract_answer
from longtrail.core.matching import matches
from longtrail.core.models import load_tokenizer
from longtrail.core.records import Message
from longtrail.data.reading import read_records
from longtrail.pipeline.run import Run
from longtrail.rollout.scheduler import RolloutFeed, Scheduler
from longtrail.rollout.tools import Search
from longtrail.train.checkpoints import Checkpoints
from longtrail.train.grpo import train_grpo
from longtrail.train.learner import Learner
from longtrail.train.schedule import plan_batches

AfterStep = Callable[[int, Iterable[tuple[str, Tensor]]], object]
"""Gets the number of steps trained, from 0, and the weights. TRL stops when it returns true."""


def ours(
    config: Config, model: Path, latency: float = 0, after_step: AfterStep | None = None, seed: int = 0
) -> Figures:
    """`seed` orders the questions and samples the rollouts. The config's own would make other questions."""
    with scratch_run(config, latency) as run:
        config, grpo, questions = run.config, config.grpo, run.inputs.training_questions
        batches = plan_batches(questions, grpo, seed)
        scheduler = Scheduler(run.agent("grpo", model), run.scorer, config.policy.concurrency, str(seed))
        feed = RolloutFeed(run.portal, scheduler, batches, grpo.group_size, grpo.max_staleness)
        learner = Learner(model, config.learner, compute_dtype("auto"))
        watch = after_step and (lambda step, _: after_step(step, learner.tensors()))
        started = time.perf_counter()
        train_grpo(config, learner, feed, Checkpoints(config, "grpo", len(questions)), watch)
        seconds = time.perf_counter() - started
        rows = list(read_records(config.out / "metrics.jsonl", dict))
        return _figures(grpo.batch_size, seconds, rows, "tool_calls")


def peer(
    config: Config,
    model: Path,
    latency: float = 0,
    after_step: AfterStep | None = None,
    seed: int = 0,
    groups_a_pass: int = 1,
    steps: int | None = None,
    **settings: Any,
) -> Figures:
    with scratch_run(config, latency) as run:
        grpo, agent, interface, tool = config.grpo, config.agent, run.interface(model), Search(run.search)

        # TRL runs a turn's calls at once only if the tool is a coroutine.
        async def search(query: str) -> str:
            """Find pages.

            Args:
                query: What to look for.
            """
            return (await asyncio.wrap_future(run.portal.start_task_soon(tool, {"query": query}))).text

        class Watch(TrainerCallback):
            def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
                if after_step and after_step(state.global_step, model.named_parameters()):
                    control.should_training_stop = True

            on_train_begin = on_step_end

        batches = plan_batches(run.inputs.training_questions, grpo, seed)
        questions = [question for batch in batches.values() for question in batch]
        prompts = [interface.ask(question.text) for question in questions]
        dataset = Dataset.from_dict(
            {
                "prompt": [[{"role": m.role, "content": m.content} for m in prompt] for prompt in prompts],
                "answers": [list(question.answers) for question in questions],
            }
        )
        tokenizer = load_tokenizer(model)
        longest = max(map(len, map(Chat(tokenizer).opening, prompts)))
        # TRL passes the tools' schemas to the template; leaving them out gives it our prompts exactly.
        tokenizer.chat_template = "{%- set tools = none %}" + tokenizer.chat_template
        tokenizer.response_template, tokenizer.padding_side = qwen3_template, "left"
        arguments = GRPOConfig(
            output_dir=str(run.config.out),
            seed=seed,
            num_generations=grpo.group_size,
            per_device_train_batch_size=groups_a_pass * grpo.group_size,
            gradient_accumulation_steps=grpo.batch_size // groups_a_pass,
            max_steps=steps or grpo.max_steps,
            shuffle_dataset=False,
            loss_type="grpo",
            max_completion_length=agent.context_tokens - longest,
            generation_kwargs={"max_new_tokens": agent.turn_tokens},
            max_tool_calling_iterations=agent.max_turns - 1,
            **peer_training_settings(grpo.learning_rate) | settings,
        )
        trainer = GRPOTrainer(
            str(model), _correct, arguments, dataset, None, tokenizer, callbacks=[Watch()], tools=[search]
        )
        started = time.perf_counter()
        trainer.train()
        rows = [row for row in trainer.state.log_history if "reward" in row]
        return _figures(grpo.batch_size, time.perf_counter() - started, rows, "tools/call_frequency")


@contextmanager
def scratch_run(config: Config, latency: float = 0) -> Iterator[Run]:
    """Each search first waits a log-normal time: `latency` at the median, ten times that for 1 in 100."""
    with TemporaryDirectory() as out, Run(config.model_copy(update={"out": Path(out)})) as run:
        search, rng = run.search.search, random.Random(config.seed)

        async def delayed(query: str) -> Any:
            await asyncio.sleep(latency * rng.lognormvariate(0, 1))
            return await search(query)

        run.search.search = delayed
        yield run


def _correct(completions: list[Any], answers: list[list[str]], **_: Any) -> list[float]:
    finals = (extract_answer(Message("assistant", turns[-1].get("content", ""))) for turns in completions)
    return [float(matches(final, gold)) for final, gold in zip(finals, answers, strict=True)]


def _figures(batch_size: int, seconds: float, rows: list[dict[str, Any]], calls: str) -> Figures:
    return {
        "speed": batch_size * len(rows) / seconds * 3600,
        "reward": fmean(row["reward"] for row in rows),
        "tool calls": fmean(row[calls] for row in rows),
    }
