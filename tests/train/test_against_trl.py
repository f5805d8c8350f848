"""TRL's trainers are the oracle, wherever our settings and theirs coincide."""

import random

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.utils import pad

from longtrail.core.models import load_tokenizer
from longtrail.core.records import Demonstration, Message
from longtrail.data.demonstrations import demonstration_record
from longtrail.train.demonstrations import to_trajectory
from longtrail.train.losses import ClippedObjective, sft_objective
from longtrail.train.samples import sft_samples
from tests.support import (
    QUESTION,
    answering,
    assert_same_gradient,
    gradient_of,
    our_gradient,
    plain_model,
    random_trajectory,
    sampled_by,
    samples_of,
    searching,
)

PLAIN = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "max_grad_norm": 0,
    "max_steps": 1,
}


def first_step(trainer):
    """The loss and the gradient that the trainer hands its optimizer."""
    gradients = {}

    class Capture(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    trainer.add_callback(Capture())
    return trainer.train().training_loss, gradients


def test_sft_equals_sft_trainer_from_the_same_messages(tiny, chat, world, tmp_path):
    def demonstration(pages):
        messages = [Message("system", "Search."), Message("user", f"Who is {pages[0].title}?")]
        for page in pages:
            messages += [searching(page.title, f"I need {page.title}."), Message("tool", page.text)]
        return Demonstration(QUESTION, (*messages, answering(pages[-1].title, "That settles it.")))

    demonstrations = [demonstration(world[n : n + 1 + n % 3]) for n in range(6)]
    dataset = Dataset.from_list([{"messages": demonstration_record(d)["messages"]} for d in demonstrations])
    arguments = SFTConfig(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        assistant_only_loss=True,
        **PLAIN,
    )
    trainer = SFTTrainer(
        plain_model(tiny), arguments, train_dataset=dataset, processing_class=load_tokenizer(tiny)
    )
    samples = sft_samples([to_trajectory(demonstration, chat) for demonstration in demonstrations], 0)

    # TRL also trains the newline after each end-of-turn token, which a policy never samples.
    def without_newlines(row):
        before = [None, *row["input_ids"]]
        return {
            "labels": [
                -100 if b == chat.end_of_turn else x for b, x in zip(before, row["labels"], strict=False)
            ]
        }

    trainer.train_dataset = trainer.train_dataset.map(without_newlines)
    assert_same_gradient(our_gradient(tiny, samples, sft_objective), first_step(trainer))


def test_a_grpo_step_equals_grpo_trainers_from_the_same_rollouts_and_rewards(tiny, tmp_path):
    """Through TRL's own advantages, with one group that has none."""
    rng, rewards = random.Random(0), [1, 0, 0, 0.5, 1, 1, 1, 1, 0, 1, 1, 0]
    trajectories = [random_trajectory(rng, rng.randint(1, 3), reward) for reward in rewards]
    sampled_by(plain_model(tiny), trajectories, temperature=0.7)
    prompts, completions, masks, logprobs = zip(*map(split, trajectories), strict=True)
    batch = {"prompt_ids": prompts, "completion_ids": completions, "logprobs": logprobs, "env_mask": masks}
    trainer = grpo_trainer(
        tiny,
        tmp_path,
        rewards,
        rollout_func=lambda *_: {name: list(values) for name, values in batch.items()},
    )
    samples = samples_of([trajectories[n : n + 4] for n in (0, 4, 8)], "token")
    assert len(samples) == 8
    assert_same_gradient(our_gradient(tiny, samples, ClippedObjective(0.2), 0.7), first_step(trainer))


@pytest.mark.parametrize(("objective", "level", "turns"), [("token", "token", 3), ("step", "sequence", 1)])
def test_stale_rollouts_are_clipped_and_capped_as_in_grpo_trainer(tiny, tmp_path, objective, level, turns):
    rng, rewards = random.Random(1), [1.0, 0.0] * 6
    trajectories = [random_trajectory(rng, turns, reward) for reward in rewards]
    sampled_by(plain_model(tiny), trajectories, noise=1.0, temperature=0.7)
    prompts, completions, masks, logprobs = (
        list(map(torch.tensor, x)) for x in zip(*map(split, trajectories), strict=True)
    )
    inputs = {
        "prompt_ids": pad(prompts, padding_side="left"),
        "prompt_mask": pad(list(map(torch.ones_like, prompts)), padding_side="left"),
        "completion_ids": pad(completions),
        "completion_mask": pad(list(map(torch.ones_like, completions))),
        "tool_mask": pad(masks),
        "old_per_token_logps": pad(logprobs),
        "advantages": (torch.tensor(rewards) - 0.5) / (torch.tensor(rewards).std() + 1e-4),
    }
    trainer = grpo_trainer(tiny, tmp_path, rewards, level)
    expected = gradient_of(trainer.model, trainer.compute_loss(trainer.model.eval(), inputs))
    samples = samples_of([trajectories], objective)
    assert_same_gradient(
        our_gradient(tiny, samples, ClippedObjective(0.2, objective == "step"), 0.7), expected
    )


def split(trajectory):
    """TRL's form: prompt, completion, a mask of the policy's tokens in it, and their log-probabilities."""
    ids, start = trajectory.segments[0].tolist(), trajectory.steps[0].start
    mask, logprobs = [0] * len(ids), [0.0] * len(ids)
    for step in trajectory.steps:
        mask[step.start : step.end], logprobs[step.start : step.end] = [1] * len(step.logprobs), step.logprobs
    return ids[:start], ids[start:], mask[start:], logprobs[start:]


def grpo_trainer(folder, out, rewards, level="token", **options):
    arguments = GRPOConfig(
        out,
        num_generations=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        temperature=0.7,
        loss_type="grpo",
        delta=3.0,
        importance_sampling_level=level,
        **PLAIN,
    )
    dataset = Dataset.from_dict({"prompt": ["a", "b", "c"]})
    return GRPOTrainer(
        plain_model(folder),
        lambda **_: rewards,
        arguments,
        dataset,
        processing_class=load_tokenizer(folder),
        **options,
    )
