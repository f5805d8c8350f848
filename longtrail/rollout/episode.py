"""The agent loop. Teaching, filtering, GRPO, evaluation and `ask` all run this one function."""

import asyncio
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from longtrail.core.chat import Chat
from longtrail.core.config import AgentConfig
from longtrail.core.errors import OutageError
from longtrail.core.interface import Interface
from longtrail.core.markup import extract_answer
from longtrail.core.records import Message, Question, Step, Stop, ToolResult, Trajectory
from longtrail.core.research import FINISH, UPDATE, Attempt, Finish
from longtrail.core.research_config import ResearchConfig
from longtrail.rollout.context import Context, as_messages
from longtrail.rollout.policy import Request, Sampler
from longtrail.rollout.research.audit import INSTRUCTIONS, Audit, Auditor, read_audit
from longtrail.rollout.research.notebook import Notebook
from longtrail.rollout.research.room import fitted_results, fitted_state
from longtrail.rollout.tools import Toolbox, refusal

ANSWER_NOW = Message("user", "No more tools. Give your final answer now.")
CITE_NOW = Message("user", f"Call {FINISH} with your answer and its evidence.")
Event = Message | Attempt | str
"""A turn or what follows it, the end of a round, or the state that a new context starts from."""


@dataclass(frozen=True)
class Agent:
    policy: Sampler
    chat: Chat
    interface: Interface
    toolbox: Toolbox
    limits: AgentConfig
    temperature: float
    answer_at_limit: bool = False
    """Evaluation asks for an answer at a limit; in training the episode is simply wrong."""
    research: ResearchConfig = field(default_factory=ResearchConfig)
    auditor: Auditor | None = None
    watch: Callable[[Event], None] = lambda event: None
    caches: Sequence[float] = ()
    """The tokens that each of the policy's replicas can cache."""
    place: int = 0
    grew: Callable[[int], None] = lambda tokens: None


async def run_episode(agent: Agent, question: Question, rollout: str) -> Trajectory:
    """`rollout` names the episode, and seeds it."""
    trajectory = Trajectory(question, [], [], rollout, agent.policy.version)
    episode = _Episode(agent, trajectory)
    try:
        async with asyncio.timeout(agent.limits.deadline_seconds):
            trajectory.stop = await episode.run()
    except TimeoutError:
        trajectory.stop, trajectory.lost_to = Stop.DEADLINE, "deadline"
        trajectory.failure = "agent.deadline_seconds passed"
    except OutageError:
        trajectory.stop = Stop.OUTAGE
    return trajectory


@contextmanager
def waiting_on(part: str, trajectory: Trajectory) -> Iterator[None]:
    """Put the time, and any outage, down to `part`."""
    started = time.perf_counter()
    try:
        yield
    except OutageError as error:
        trajectory.lost_to, trajectory.failure = part, str(error)
        raise
    finally:
        trajectory.seconds[part] += time.perf_counter() - started


class _Episode:
    def __init__(self, agent: Agent, trajectory: Trajectory) -> None:
        self._agent, self._trajectory, self._steps = agent, trajectory, trajectory.steps
        self._context, research = Context(agent.chat, agent.interface, trajectory), agent.research
        self._notebook = Notebook(research, trajectory) if research.enabled else None
        self._max_turns = research.max_turns if research.enabled else math.inf
        self._max_tokens = research.max_tokens if research.enabled else math.inf
        self._size = agent.limits.context_tokens
        self._turn_room = min(agent.limits.turn_tokens, self._size // 8)
        # A context that can start afresh keeps nothing back, so that it fills exactly as it did in training.
        if agent.answer_at_limit and not (research.updates or agent.limits.drop_results):
            self._size -= self._turn_room + 1 + len(agent.chat.follow_up([ANSWER_NOW]))
        self._update_at = int(research.update_at * self._size)

    async def run(self) -> Stop:
        """The outer loop. Without research it has one round, and no ruling."""
        research, notebook = self._agent.research, self._notebook
        rounds = research.max_rounds if notebook and research.outer_loop else 1
        for left in reversed(range(rounds)):
            stop = await self._round()
            can_go_on = bool(left) and self._has_budget()
            if self._agent.answer_at_limit and self._steps and not (can_go_on or self._has_answer()):
                await self._ask_for_answer()
            if not notebook:
                break
            audit = await self._audit(notebook) if notebook.finish and research.outer_loop else None
            self._agent.watch(attempt := notebook.conclude(audit, can_go_on))
            if best := notebook.dossier.best:
                self._trajectory.answer = best.answer
            if attempt.decision in ("accept", "stop"):
                break
            self._start_afresh(notebook, keep=attempt.decision == "refine")
        return stop

    async def _round(self) -> Stop:
        context, notebook = self._context, self._notebook
        last_turn = min(len(self._steps) + self._agent.limits.max_turns, self._max_turns)
        while len(context) < self._limit:
            step = await self._take_turn(self._limit)
            is_last = len(self._steps) >= last_turn
            if not context.turn_ended:
                return self._full if len(context) >= self._limit else Stop.TURN_TOKENS
            if step.message.is_final:
                if self._take_answer(step) and not is_last and self._show([CITE_NOW], self._limit):
                    continue
                return Stop.ANSWERED
            if is_last and not self._calls(step, FINISH):
                return Stop.TURNS
            results = await self._respond(step)
            if notebook and self._calls(step, FINISH) and not results[0].refused:
                return Stop.ANSWERED
            if is_last:
                return Stop.TURNS
            if notebook and self._calls(step, UPDATE) and not results[0].refused:
                self._start_afresh(notebook)
            elif not self._show_results(step, results):
                break
        return self._full

    @property
    def _limit(self) -> int:
        """How long this context may grow."""
        return int(min(self._size, self._max_tokens - self._context.spent))

    @property
    def _full(self) -> Stop:
        return Stop.CONTEXT if self._limit == self._size else Stop.TOKENS

    def _has_budget(self) -> bool:
        """For a round that does more than read its prompt."""
        tokens = self._context.spent + len(self._context) + self._update_at
        return len(self._steps) + 1 < self._max_turns and tokens < self._max_tokens

    def _has_answer(self) -> bool:
        return self._trajectory.answer is not None or bool(self._notebook and self._notebook.finish)

    def _calls(self, step: Step, tool: str) -> bool:
        return bool(self._notebook) and [call.name for call in step.message.calls] == [tool]

    def _take_answer(self, step: Step) -> bool:
        """From a turn with no call. Returns whether to ask, once a round, for its evidence."""
        answer, notebook = extract_answer(step.message), self._notebook
        if not notebook:
            self._trajectory.answer = answer
            return False
        is_first = not notebook.finish
        if answer:
            notebook.take_answer(Finish(answer=answer))
        return bool(answer and is_first and notebook.dossier.evidence)

    async def _respond(self, step: Step) -> Sequence[ToolResult]:
        toolbox, notebook = self._agent.toolbox, self._notebook
        with waiting_on("tool", self._trajectory):
            if notebook:
                return await notebook.respond(step.message, toolbox)
            return await toolbox.respond(step.message)

    def _show_results(self, step: Step, results: Sequence[ToolResult]) -> bool:
        context, notice = self._context, list[Message]()
        if self._agent.research.updates:
            results, notice = fitted_results(context, step, results, self._update_at)
        messages, drops = [*as_messages(results), *notice], self._agent.limits.drop_results
        limit = self._limit - min(self._agent.limits.turn_tokens, self._size // 3) * drops
        if shown := self._show(messages, limit) or (drops and context.drop_oldest(messages, limit)):
            step.results += results
        return shown

    def _show(self, messages: Sequence[Message], limit: float) -> bool:
        for message in messages:
            self._agent.watch(message)
        return self._context.show(messages, limit)

    def _start_afresh(self, notebook: Notebook, keep: bool = True) -> None:
        state = fitted_state(self._context, notebook.state, self._update_at) if keep else ""
        self._agent.watch(state)
        self._context.open(self._context.prompt(state))

    async def _ask_for_answer(self) -> None:
        context, limit = self._context, self._agent.limits.context_tokens
        if not self._show([ANSWER_NOW], limit - self._turn_room + 1):
            if self._notebook and self._agent.research.updates:
                state = fitted_state(context, self._notebook.state, self._update_at)
                context.open(context.prompt(f"{state}\n\n{ANSWER_NOW.content}"))
            elif self._agent.limits.drop_results:
                context.drop_oldest([ANSWER_NOW], limit - self._turn_room)
            if len(context) >= limit or ANSWER_NOW.content not in context.messages[-1].content:
                return
        step = await self._take_turn(limit)
        if self._context.turn_ended and step.message.is_final:
            self._take_answer(step)
        elif self._context.turn_ended and self._calls(step, FINISH):
            await self._respond(step)

    async def _audit(self, notebook: Notebook) -> Audit | None:
        """The policy audits in a context of its own. Where it cannot, the check of citations stands alone."""
        if self._agent.auditor:
            with waiting_on("auditor", self._trajectory):
                return await self._agent.auditor.audit(notebook.case())
        messages = self._agent.interface.ask(f"{INSTRUCTIONS}\n\n{notebook.case()}")
        if self._context.size(messages) + self._turn_room >= self._size:
            return None
        self._context.open(messages)
        step = await self._take_turn(self._size, audits=True)
        if not (audit := read_audit(step.message.content)):
            step.results.append(refusal("not an audit"))
        return audit

    async def _take_turn(self, limit: int, audits: bool = False) -> Step:
        agent, trajectory = self._agent, self._trajectory
        turn = hashlib.blake2b(f"{trajectory.rollout}/{len(self._steps)}".encode(), digest_size=7)
        request = Request(
            prompt=self._context.ids.tolist(),
            max_tokens=min(agent.limits.turn_tokens, limit - len(self._context)),
            temperature=agent.temperature,
            seed=int.from_bytes(turn.digest()),
            stop_ids=agent.chat.stop_ids,
            weights_version=trajectory.weights_version,
            place=agent.place,
            episode=trajectory,
        )
        with waiting_on("policy", trajectory):
            completion = await agent.policy.generate(request)
        step = self._context.add_turn(completion)
        agent.grew(len(self._context))
        if not audits:
            agent.watch(step.message)
        return step
