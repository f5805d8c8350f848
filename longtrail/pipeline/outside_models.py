"""The models that a run consults and does not train: the judge, the auditor and paid LLMs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property

from longtrail.core.config_types import LlmConfig
from longtrail.core.ledger import Ledger, PaidLlm
from longtrail.core.records import Question
from longtrail.core.synth_config import PaidLlmConfig
from longtrail.core.terminal import say
from longtrail.evaluate.protocols import Protocols
from longtrail.pipeline.folder import ledger_path
from longtrail.pipeline.tools import ToolRun
from longtrail.rewards.judge import Judge
from longtrail.rewards.recall import Finder, reranker_finder
from longtrail.rewards.scoring import Scorer
from longtrail.rollout.research.audit import Auditor
from longtrail.search.scorers import Relevance


class ConsultingRun(ToolRun):
    _endpoint: PaidLlm | None = None

    @cached_property
    def judge(self) -> Judge | None:
        judge = self._judge("reward.judge", self.config.reward.judge)
        if judge:
            self.wait(judge.check)
        return judge

    @cached_property
    def auditor(self) -> Auditor | None:
        research = self.config.research
        if not (research.enabled and research.outer_loop and research.auditor):
            return None
        auditor = Auditor(research.auditor)
        self.close_on_loop(auditor.close)
        self.wait(auditor.check)
        return auditor

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.config.reward, self.judge, self._finder, self.config.key_steps)

    @cached_property
    def protocols(self) -> Protocols:
        return Protocols(self.config.eval)

    @cached_property
    def grader(self) -> Scorer:
        """Evaluation's scorer, which follows each question's protocol."""
        config = self.config
        return Scorer(config.reward, self._eval_judge, self._finder, config.key_steps, self.protocols.rubric)

    def check_grader(self, questions: Sequence[Question]) -> None:
        _ = self.grader
        if judge := self._eval_judge:
            for rubric in dict.fromkeys(map(self.protocols.rubric, questions)):
                self.wait(judge.check, rubric)
        elif names := sorted({question.benchmark for question in questions} - {""}):
            say(
                f"eval.judge: not set, so {', '.join(names)} will be graded by matching alone. That is no "
                "benchmark score. Set it later, and the stored episodes are graded again"
            )

    def endpoint(self, ledger: str) -> PaidLlm:
        """`policy.llm`. One client counts all of a command's calls against the budget."""
        assert self.config.policy.llm
        if not self._endpoint:
            self._endpoint = self.paid_llm("policy.llm", self.config.policy.llm, self.ledger(ledger))
        return self._endpoint

    def paid_llm(self, key: str, config: PaidLlmConfig, ledger: Ledger) -> PaidLlm:
        llm = PaidLlm(key, config, ledger)
        self.close_on_loop(llm.close)
        return llm

    def ledger(self, stage: str) -> Ledger:
        return self._cleanup.enter_context(closing(Ledger(ledger_path(self.config, stage))))

    @cached_property
    def _eval_judge(self) -> Judge | None:
        return self._judge("eval.judge" if self.config.eval.judge else "reward.judge", self.config.eval_judge)

    def _judge(self, key: str, config: LlmConfig | None) -> Judge | None:
        if not config:
            return None
        self.close_on_loop((judge := Judge(config, self.cache, key, self.config.patience_seconds)).close)
        return judge

    @cached_property
    def _finder(self) -> Finder | None:
        if self.config.reward.recall_judge != "reranker":
            return self.judge.finds if self.config.reward.recall_judge and self.judge else None
        thread = self._cleanup.enter_context(ThreadPoolExecutor(1, "recall"))
        reranker = Relevance(self.config.search, self.cache, 1, thread)
        self.close_on_loop(reranker.close)
        self.wait(reranker.check)
        return reranker_finder(reranker)
