"""Continuous batching for the in-process policy: requests join and leave between forward passes."""

import hashlib
import random
from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from cachetools import LRUCache

from longtrail.rollout.decoders import Decoder, Feed
from longtrail.rollout.drafts import LOOKBACK, Habits
from longtrail.rollout.odds import Odds, odds_of
from longtrail.rollout.policy import Completion, Request

_PREFILL_TOKENS_PER_PASS = 2048
_DRAFTED_PER_PASS = 2048
_PASS_OVERHEAD_TOKENS = 24
_CONSIDERED_PER_PASS = 512
REMEMBERED_LOGIT_BYTES = 2**28


@dataclass(eq=False)
class Job:
    request: Request
    completion: Completion = field(default_factory=lambda: Completion([], []))
    abandoned: bool = False
    slot: int = 0
    unread: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.request.seed)
        self.recent = self.request.prompt[-LOOKBACK:]
        self._read = hashlib.sha256(array("d", [self.request.weights_version, self.request.temperature]))
        self._read.update(array("i", self.request.prompt))

    @property
    def key(self) -> bytes:
        """Jobs with the same key have the same odds next."""
        return self._read.digest()

    def draw(self, odds: Odds) -> int:
        """From its own generator, so its text depends neither on its neighbours nor on drafts."""
        token, logprob = odds.draw(1 - self.random.random())
        self.completion.ids.append(token)
        self.completion.logprobs.append(logprob)
        self.unread, self.recent = [token], [*self.recent, token][-LOOKBACK:]
        self._read.update(array("i", self.unread))
        return token

    @property
    def done(self) -> bool:
        ids = self.completion.ids
        return len(ids) == self.request.max_tokens or (bool(ids) and ids[-1] in self.request.stop_ids)


class Batcher:
    """A slot keeps its tokens after its request ends, for the episode's next turn or a sibling to reuse.

    Odds are kept too, so a sibling needs no slot and no pass until it draws a token of its own.
    """

    def __init__(self, decoder: Decoder, context: int) -> None:
        self._decoder = decoder
        self._tokens = np.zeros((decoder.slots, context), np.int32)
        self._lengths = np.zeros(decoder.slots, np.int64)
        self._versions = np.full(decoder.slots, -1)
        self._free = list(range(decoder.slots))
        self._running: list[Job] = []
        self._odds = LRUCache[bytes, Odds](REMEMBERED_LOGIT_BYTES, lambda odds: odds.logits.nbytes)
        self._habits = Habits()
        self.waiting: deque[Job] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._running or self.waiting)

    def forget_odds(self) -> None:
        self._odds.clear()

    @torch.inference_mode()
    def advance(self) -> list[Job]:
        """One forward pass. Returns the jobs that it finished."""
        answered = self._admit()
        if fed := self._feeds():
            logits = self._decoder.next_logits([feed for _, feed in fed])
            temperatures = [job.request.temperature for job, feed in fed for _ in range(feed.drafted + 1)]
            odds = iter(odds_of(logits, temperatures))
            for job, feed in fed:
                own = list(islice(odds, feed.drafted + 1))
                if not job.unread:
                    self._draw(job, feed.ids[len(feed.ids) - feed.drafted :], own)
        finished = [job for job in self._running if job.done or job.abandoned]
        self._running = [job for job in self._running if job not in finished]
        self._free += [job.slot for job in finished]
        return answered + finished

    def _admit(self) -> list[Job]:
        """Returns the jobs that known odds were enough for."""
        jobs = [self.waiting.popleft() for _ in range(min(len(self.waiting), _CONSIDERED_PER_PASS))]
        for job in jobs:
            while not job.done and job.key in self._odds:
                job.draw(self._odds[job.key])
        coming, deferred = {job.key for job in self._running}, []
        for job in (job for job in jobs if not (job.done or job.abandoned)):
            if job.key in coming or not self._free:
                deferred.append(job)
            else:
                self._place(job)
                coming.add(job.key)
        self.waiting.extendleft(reversed(deferred))
        return [job for job in jobs if job.done]

    def _place(self, job: Job) -> None:
        prompt, version = [*job.request.prompt, *job.completion.ids], job.request.weights_version
        # The last token is always read again, for its logits.
        differs = np.ones((len(self._tokens), len(prompt)), bool)
        differs[:, :-1] = self._tokens[:, : len(prompt) - 1] != np.array(prompt[:-1], np.int32)
        shared = np.minimum(differs.argmax(1), self._lengths) * (self._versions == version)
        source = int(shared.argmax())
        continued = (slot for slot in self._free if self._lengths[slot] == shared[slot] == shared[source])
        job.slot = next(continued, self._free[0])
        self._free.remove(job.slot)
        source = job.slot if shared[job.slot] == shared[source] else source
        length = self._decoder.share_prefix(source, job.slot, int(shared[source]))
        self._tokens[job.slot, :length] = prompt[:length]
        self._lengths[job.slot], self._versions[job.slot] = length, version
        job.unread = prompt[length:]
        self._running.append(job)

    def _feeds(self) -> list[tuple[Job, Feed]]:
        fed, budget = [], _PREFILL_TOKENS_PER_PASS
        for job in self._running:
            ids = job.unread[: max(budget, 1)]
            budget -= len(ids) - 1
            job.unread = job.unread[len(ids) :]
            draft = self._draft(job) if self._decoder.reads_drafts and not job.unread else []
            start, ids = int(self._lengths[job.slot]), ids + draft
            self._tokens[job.slot, start : start + len(ids)] = ids
            self._lengths[job.slot] += len(ids)
            fed.append((job, Feed(job.slot, start, ids, len(draft))))
        return sorted(fed, key=lambda pair: len(pair[1].ids) > 1)

    def _draft(self, job: Job) -> list[int]:
        """The more jobs share a pass, the less a saved one is worth, so the surer a guess must be."""
        room, jobs = job.request.max_tokens - len(job.completion.ids) - 1, len(self._running)
        limit, least_chance = min(room, _DRAFTED_PER_PASS // jobs), jobs / (jobs + _PASS_OVERHEAD_TOKENS)
        return self._habits.draft(job.recent, limit, job.request.stop_ids, max(least_chance, 0.3))

    def _draw(self, job: Job, draft: list[int], following: list[Odds]) -> None:
        """The odds after a drafted token hold only if the job draws that very token."""
        for odds in following:
            self._odds[job.key], recent = odds, job.recent
            self._habits.note(recent, token := job.draw(odds))
            if draft[:1] != [token]:
                break
            draft = draft[1:]
        self._lengths[job.slot] -= len(draft)
