"""A few pages, and an agent whose turns a test dictates."""

import copy
import json
from dataclasses import replace

import numpy as np

from longtrail.core.config import AgentConfig
from longtrail.core.records import Message, Question
from longtrail.core.research_config import ResearchConfig
from longtrail.rollout.episode import run_episode
from longtrail.rollout.tools import Toolbox
from tests.support import Script, agent_for, calling, samples_of, searching

QUESTION = Question("q", "Which painter from Ardal won the prize?", ("Ada Lind",))
PAGES = {
    "ada": {"url": "https://en.wikipedia.org/Ada", "title": "Ada Lind", "snippet": "She was born in Ardal."},
    "bo": {"url": "https://a.example/bo", "title": "Bo Moor", "snippet": "He was born in Brek."},
    "prize": {"url": "https://a.example/p", "title": "Prize", "snippet": "Ada Lind and Bo Moor won it."},
    "forum": {
        "url": "https://old.reddit.com/a",
        "title": "Forum",
        "snippet": "Ada was born in Ardal, I hear.",
    },
    "old": {
        "url": "u://old",
        "title": "News",
        "snippet": "She was born in Ardal.",
        "published": "1999-01-02",
    },
    "long": {"url": "u://long", "title": "Long", "snippet": "Rain fell. " * 900 + "The owl is called Hoot."},
}


class Library:
    async def search(self, query):
        return [
            PAGES.get(query) or {"url": f"u://{query}", "title": query, "snippet": f"All on {query}. " * 20}
        ]

    def counts(self):
        return {}


def cite(id, quote):
    return [{"id": id, "quote": quote}]


def finishing(answer, evidence=(), constraints=(), **more):
    claims = [{"claim": f"It is {answer}", "evidence": list(evidence)}]
    return calling("finish", answer=answer, claims=claims, constraints=list(constraints), **more)


def auditing(missing=(), **statuses):
    rulings = [{"id": id, "status": status, "reason": "so it says"} for id, status in statuses.items()]
    return Message("assistant", json.dumps({"constraints": rulings, "missing": list(missing)}))


def researcher(policy, chat, limits=(), evaluating=False, auditor=None, **settings):
    agent = agent_for(policy, chat, Toolbox(AgentConfig(), Library()), evaluating, **dict(limits))
    return replace(agent, research=ResearchConfig(**{"enabled": True} | settings), auditor=auditor)


async def research(chat, *turns, **settings):
    """The trajectory, and the text of each prompt."""
    agent = researcher(policy := Script(chat, *turns), chat, **settings)
    trajectory = await run_episode(agent, QUESTION, "r")
    for request, step in zip(policy.requests, trajectory.steps, strict=not trajectory.lost):
        assert request.prompt == trajectory.segments[step.segment][: step.start].tolist()
        assert 0 < request.max_tokens <= agent.limits.context_tokens - len(request.prompt)
    return trajectory, [chat.decode(request.prompt) for request in policy.requests]


async def largest_gap_over_segments(policy, chat, learner):
    """A real policy samples each turn. What its tokens mean is dictated, so that the loop goes on."""
    update = calling("update_context", findings=[{"claim": "Born there", "evidence": cite("E1", "in Ardal")}])
    meanings = [searching("ada"), update, searching("bo"), finishing("Bo"), auditing(ANSWER="unresolved")]
    meanings += [searching("prize"), finishing("Ada", cite("E1", "in Ardal")), auditing(ANSWER="supported")]
    runs = []
    for reward in (0, 1):
        dictated = copy.copy(chat)
        dictated.stop_ids = frozenset(range(0, len(chat.tokenizer), 6)) | chat.stop_ids
        dictated.parse = lambda ids, left=[*meanings]: left.pop(0)
        agent = researcher(policy, dictated, {"context_tokens": 2048})
        runs.append(replace(await run_episode(agent, QUESTION, str(reward)), reward=reward))
    samples = samples_of([runs], "step")
    assert len(samples) == 2 * 5
    gaps = (np.array(learner.logprobs(s.ids))[s.trained - 1] - s.sampler_logprobs for s in samples)
    return max(np.abs(gap).max() for gap in gaps)
