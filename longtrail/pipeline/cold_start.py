"""The sft stage."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from longtrail.core.config import SftStage
from longtrail.core.errors import LongtrailError
from longtrail.core.interface import Interface
from longtrail.core.records import Json
from longtrail.core.terminal import say
from longtrail.data.files import content_hash
from longtrail.pipeline.dependencies import stage_settings
from longtrail.pipeline.folder import StageFolder
from longtrail.pipeline.stage import Stage, TrainingStage, save_model
from longtrail.pipeline.teaching import Teach
from longtrail.rewards.key_steps import choose_key_steps, key_step_share
from longtrail.train.sft import Phase, train_sft
from longtrail.train.tokens import SftData, prepare, question_digest


class Sft(TrainingStage):
    name = "sft"
    feeds = ("filter", "grpo")

    @property
    def interface(self) -> Interface:
        """The model is asked as the first file of its last stage asks."""
        called = {name for data in self._data.values() for name in data.interface.called_tools}
        return replace(self._data[self._stages[-1].data[0]].interface, called_tools=sorted(called))

    def inputs(self) -> Json:
        config, stages = self.config, self._stages
        inputs = stage_settings(config, self.name)
        if not config.sft.stages:
            return inputs | {"sft.data": content_hash(stages[0].data[0])}
        described = [stage.model_dump() | {"data": list(map(content_hash, stage.data))} for stage in stages]
        return inputs | {"sft.stages": described}

    def check_ready(self) -> None:
        for path, data in self._data.items():
            name = f"sft: {path.name}" if self.config.sft.stages else "sft"
            say(
                f"{name}: {len(data.trajectories)} trajectories, {data.counts['tokens']:,} tokens, "
                f"{key_step_share(data.trajectories):.0%} key steps. {data.counts['cut']} lose their end to "
                f"sft.max_tokens, and {data.counts['dropped']} with nothing left to train on are dropped"
                + f". sft.turns leaves out {data.counts['left_out']}"
                * bool(self.config.sft.turns)
            )
            if data.counts["left_out"] == data.counts["records"]:
                raise LongtrailError(f"sft.turns: no record in {path} has that many turns")
            if not data.trajectories:
                raise LongtrailError(f"sft.max_tokens: no record in {path} has a trained token within it")
            self._check_apart(path, data)
            longest = max(len(ids) for trajectory in data.trajectories for ids in trajectory.segments)
            self.run.check_context("sft.max_tokens", longest)
        for stage, phase in zip(self._stages, self.phases(), strict=True):
            if phase.replay_weight and not key_step_share(phase.trajectories):
                raise LongtrailError(
                    f"key_steps.replay_weight: {stage.data[0]} has no key step by key_steps.rules. Add "
                    "`answers`, `entities` or `key_step` marks to the records, or set "
                    + ("that stage's replay_weight to 0" if self.config.sft.stages else "it to 0")
                )

    def _check_apart(self, path: Path, data: SftData) -> None:
        config = self.config
        if config.eval.enabled and (config.eval.data or config.grpo.data):
            seen = sum(question_digest(question) in data.asked for question in self.run.inputs.eval_questions)
            if seen:
                raise LongtrailError(
                    f"sft.data: {path} shows the answers to {seen} of the questions to evaluate. Remove "
                    "those records, or set eval.data to other questions"
                )

    def produce(self) -> Json:
        phases, interface, files = self.phases(), self.interface, list(self._data.values())
        del self._data
        with self.run.cluster.learner(self.name, self.run.base_model) as learner:
            train_sft(self.config, learner, phases)
            save_model(self.config, self.path, learner, self.run.base_chat, interface)
        counts = {name: sum(data.counts[name] for data in files) for name in files[0].counts}
        return counts | {"key_step_share": key_step_share(t for data in files for t in data.trajectories)}

    def is_done(self, folder: StageFolder) -> bool:
        """With stages, a new length would change which data the finished steps had."""
        return Stage.is_done(self, folder) if self.config.sft.stages else super().is_done(folder)

    def example_count(self) -> int:
        return len(self.phases()[0].trajectories)

    @property
    def _stages(self) -> list[SftStage]:
        """Each with its files."""
        usual = {"data": (self.config.sft.data or Teach(self.run).trajectories,)}
        stages = self.config.sft.stages or [SftStage()]
        return [stage if stage.data else stage.model_copy(update=usual) for stage in stages]

    @cached_property
    def _data(self) -> dict[Path, SftData]:
        run, config = self.run, self.config
        cache, files = config.sft.cache or config.out / "tokens", {}
        for path in dict.fromkeys(path for stage in self._stages for path in stage.data):
            files[path] = prepare(
                path, run.base_chat, run.configured_interface, config.sft.max_tokens, cache, config.sft.turns
            )
            for number, trajectory in enumerate(files[path].trajectories):
                choose_key_steps(trajectory, config.key_steps, f"{config.seed}/{number}")
        return files

    def phases(self) -> list[Phase]:
        usual = self.config.key_steps.replay_weight
        return [
            Phase(
                [trajectory for path in stage.data for trajectory in self._data[path].trajectories],
                self.config.sft.in_stage(stage),
                usual if stage.replay_weight is None else stage.replay_weight,
            )
            for stage in self._stages
        ]
