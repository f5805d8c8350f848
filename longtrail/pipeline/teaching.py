"""The teach stage."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from statistics import fmean

from longtrail.core.errors import BudgetError, LongtrailError
from longtrail.core.ledger import PaidLlm
from longtrail.core.records import Json, Question
from longtrail.core.storage import digest, write_jsonl
from longtrail.core.terminal import in_words, say
from longtrail.data.questions import question_record, read_questions
from longtrail.pipeline.dependencies import stage_settings, try_settings
from longtrail.pipeline.indexes import index_folder
from longtrail.pipeline.inputs import questions_hash
from longtrail.pipeline.stage import Stage
from longtrail.rewards.scoring import Scorer
from longtrail.rollout.scheduler import Scheduler
from longtrail.search.index import LocalIndex
from longtrail.search.service import SearchTool
from longtrail.synth.scripted import ScriptedTeacher
from longtrail.synth.teacher import KEPT, LOST, Teaching, mixed

_SCRIPTS_AT_ONCE = 16


class Teach(Stage):
    name = "teach"

    @property
    def trajectories(self) -> Path:
        return self.path / "trajectories.jsonl"

    def inputs(self) -> Json:
        return stage_settings(self.config, self.name) | {"teach.data": questions_hash(self._questions)}

    def check_ready(self) -> None:
        if not self._questions:
            raise LongtrailError("synth.sft_share: it leaves no question for the teacher")
        if self.config.teach.llm:
            self.run.wait(self._search.check)

    def produce(self) -> Json:
        run, config = self.run, self.config
        vetted = (
            [q for split in ("grpo", "eval") for q in run.inputs.generated(split)] if config.teach.vet else []
        )
        ledger = run.ledger(self.name)
        llm = run.paid_llm("teach.llm", config.teach.llm, ledger) if config.teach.llm else None
        identity = digest([try_settings(config), self._search.corpus]).hex()
        teaching = Teaching(self._scheduler(llm), config.teach, ledger, identity, llm)
        try:
            run.wait(teaching.teach, self._questions, vetted, self._concurrency)
        except BudgetError as error:
            kept = self._write(teaching)["trajectories"]
            raise LongtrailError(f"{error}\n{kept} trajectories so far are in {self.path}") from error
        result = self._write(teaching)
        if not result["trajectories"]:
            cause = (
                "teach.short_share: no run is long"
                if result["too_short"]
                else "teach: it solved no question to learn from"
            )
            raise LongtrailError(f"{cause}. {teaching.last_failure}".rstrip())
        return result

    @cached_property
    def _questions(self) -> list[Question]:
        config, inputs = self.config, self.run.inputs
        if not config.teach.data:
            return inputs.generated("sft")
        questions = read_questions(config.teach.data, None, config.columns)
        return (
            inputs.without_held_out("teach.data", questions)
            if config.eval.data or config.grpo.data
            else questions
        )

    @property
    def _concurrency(self) -> int:
        return self.config.teach.llm.concurrency if self.config.teach.llm else _SCRIPTS_AT_ONCE

    @cached_property
    def _search(self) -> SearchTool:
        run, config = self.run, self.config
        if config.teach.llm and (config.teach.data or config.synthesises_from_corpus):
            return run.search
        # These questions can be solved only in the pages that they were made from.
        return run.search_over([LocalIndex(index_folder(config, [run.inputs.synthesis.corpus]))])

    def _scheduler(self, llm: PaidLlm | None) -> Scheduler:
        run, config, tokens = self.run, self.config, self.config.teach.context_tokens
        own = {"context_tokens": tokens, "turn_tokens": tokens}
        if config.manages_context:
            # It must show the student what to do when the student's own context fills.
            own = {"context_tokens": min(tokens, config.agent.context_tokens)}
        limits = config.agent.model_copy(update=own | {"max_turns": config.teach.max_turns})
        writer = llm or ScriptedTeacher(run.base_chat, config.teach, config.research)
        agent = run.writing_agent(writer, limits, self._search)
        scorer = Scorer(config.reward.model_copy(update={"function": None}), run.judge if llm else None)
        return Scheduler(agent, scorer, self._concurrency, f"{config.seed}/{self.name}")

    def _write(self, teaching: Teaching) -> Json:
        tries, teach = teaching.in_order(), self.config.teach
        good = [run for run in tries if run.fate == KEPT and run.gives_data]
        runs = mixed(good, teach, self.config.seed)
        solved = {run.question: None for run in tries if run.fate == KEPT}
        # An outage says nothing about a question.
        unsolved = {run.question: None for run in tries if run.fate != LOST and run.question not in solved}
        write_jsonl(self.trajectories, teaching.records(runs))
        write_jsonl(self.path / "questions.jsonl", map(question_record, solved))
        calls, fates = fmean([run.calls for run in runs] or [0]), Counter(run.fate for run in tries)
        say(f"teach: {len(solved)} questions solved, {len(unsolved)} never. Tries: {in_words(fates)}")
        say(
            f"teach: {len(runs)} trajectories of {calls:.1f} tool calls on average, "
            f"{sum(run.calls < teach.long_calls for run in runs)} of them short. "
            + (f"{len(good) - len(runs)} more short ones are left out. " if len(runs) < len(good) else "")
            + (teaching.llm.spent if teaching.llm else "")
        )
        return {
            "questions": len(self._questions),
            "solved": len(solved),
            "unsolved": [question.id for question in unsolved],
            "tries": dict(fates),
            "trajectories": len(runs),
            "too_short": len(good) - len(runs),
            "tool_calls": calls,
            "llm": teaching.llm and teaching.llm.figures(),
        }
