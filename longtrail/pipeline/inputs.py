"""What a run starts from: its questions and pages. Each is read or generated when first needed."""

import hashlib
import json
import random
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from longtrail.core.config import Config
from longtrail.core.errors import LongtrailError
from longtrail.core.records import Json, Question
from longtrail.core.terminal import say
from longtrail.data.questions import question_record, read_questions
from longtrail.pipeline.folder import StageFolder
from longtrail.pipeline.synthesis import Synth


class Inputs:
    def __init__(self, config: Config) -> None:
        self._config = config

    @cached_property
    def synthesis(self) -> Synth:
        """Made if need be."""
        if not self._config.synth.enabled:
            raise LongtrailError(
                "sft.data and grpo.data: set your own or synth.enabled=true, as this recipe generates none"
            )
        (stage := Synth(self._config)).execute()
        return stage

    def generated(self, split: str) -> list[Question]:
        return read_questions(self.synthesis.path / "questions.jsonl", split)

    @cached_property
    def eval_sets(self) -> dict[str, list[Question]]:
        """Each is named after its benchmark, or else its file."""
        config = self._config
        sets = {} if config.eval.data else {"held-out": self._held_out}
        for path in config.eval.data:
            questions = read_questions(path, None, config.columns)
            benchmark, *others = {question.benchmark for question in questions} or [""]
            if others and config.eval.protocol is None:
                raise LongtrailError(f"eval.data: {path} mixes benchmarks. List their files: eval.data=[a,b]")
            name = benchmark if benchmark and not others and benchmark not in sets else path.stem
            sets[f"{name}-{len(sets) + 1}" if name in sets else name] = questions
        sets = {name: _sample(own, config.eval.questions, config.eval.skip) for name, own in sets.items()}
        if not all(sets.values()):
            raise LongtrailError("eval.data: there is no question to evaluate; set it, or eval.enabled=false")
        return sets

    @cached_property
    def eval_questions(self) -> list[Question]:
        return [question for questions in self.eval_sets.values() for question in questions]

    @cached_property
    def dev_questions(self) -> list[Question]:
        """They choose the best model, so they are neither trained on nor among those to evaluate."""
        config = self._config
        if not (config.eval.every and config.grpo.enabled):
            return []
        if config.eval.dev_data:
            return _sample(self._apart("eval.dev_data", config.eval.dev_data), config.eval.dev_questions)
        if not (count := min(len(self._trainable) // 10, config.eval.dev_questions)):
            raise LongtrailError("eval.dev_data: set it, since grpo.data has too few questions to spare any")
        return _sample(self._trainable, count)

    @cached_property
    def calibration_questions(self) -> list[Question]:
        research = self._config.research
        return (
            self._apart("research.dev_data", research.dev_data)
            if research.enabled and research.dev_data
            else []
        )

    @cached_property
    def training_questions(self) -> list[Question]:
        spared = {question.text for question in self.dev_questions}
        return [question for question in self._trainable if question.text not in spared]

    def without_held_out(self, key: str, questions: list[Question]) -> list[Question]:
        held_out = {question.text for question in self.eval_questions} if self._config.eval.enabled else set()
        kept = [question for question in questions if question.text not in held_out]
        if removed := len(questions) - len(kept):
            say(f"{key}: {removed} questions are held out for evaluation, and {len(kept)} remain")
        return kept

    @cached_property
    def corpora(self) -> list[Path]:
        """`corpus`, or else the pages that belong to the run's questions."""
        config = self._config
        if config.corpus:
            return [config.corpus]
        if not config.grpo.data and not config.synth.enabled:
            if not config.eval.data:
                raise LongtrailError("corpus: set it, since search.engine=local has no pages to search")
            return list(config.eval.data)
        training = config.grpo.data or self.synthesis.corpus
        development = filter(None, [config.grpo.data and config.eval.dev_data])
        return list(dict.fromkeys([training, *config.eval.data, *development]))

    @property
    def _held_out(self) -> list[Question]:
        if self._config.grpo.data:
            return _sample(self._own_questions, len(self._own_questions) // 10)
        return self._searchable_generated("eval") if self._config.synth.enabled else []

    @cached_property
    def _trainable(self) -> list[Question]:
        if not self._config.grpo.data:
            return self._searchable_generated("grpo")
        return self.without_held_out("grpo.data", self._own_questions)

    def _apart(self, key: str, path: Path) -> list[Question]:
        if not (questions := self.without_held_out(key, read_questions(path, None, self._config.columns))):
            raise LongtrailError(f"{key}: all of its questions are among those to evaluate")
        return questions

    @cached_property
    def _own_questions(self) -> list[Question]:
        config = self._config
        return read_questions(config.grpo.data, None, config.columns) if config.grpo.data else []

    def _searchable_generated(self, split: str) -> list[Question]:
        config = self._config
        elsewhere = config.corpus or not {"local", "service"} & set(config.search.engines)
        if elsewhere and not config.synthesises_from_corpus:
            raise LongtrailError(
                f"{split}.data: required, since your own pages cannot answer generated questions"
            )
        taught = config.teach.vet and StageFolder(config.out / "teach").result
        unsolved = set(taught["unsolved"] if taught else ())
        return [question for question in self.generated(split) if question.id not in unsolved]


def questions_hash(questions: list[Question]) -> str:
    """Of what they say, wherever they come from."""
    records: list[Json] = [question_record(replace(q, benchmark="", subset="", canary="")) for q in questions]
    return hashlib.sha256(json.dumps(records).encode()).hexdigest()[:16]


def _sample(questions: list[Question], count: int | None, skip: int = 0) -> list[Question]:
    """The same questions for every seed, so that runs can be compared; a longer sample extends a shorter."""
    order = random.Random(0).sample(range(len(questions)), len(questions))
    return [questions[index] for index in sorted(order[skip:][:count])]
