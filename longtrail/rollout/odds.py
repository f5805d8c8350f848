"""The distribution of a next token, in a form that makes most draws free."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_CPU_CACHE_LOGITS = 2**19


@dataclass(frozen=True, slots=True)
class Odds:
    logits: Tensor
    temperature: float
    likeliest: int
    logprob: float

    def draw(self, uniform: float) -> tuple[int, float]:
        """A token and its log-probability, for a number in (0, 1]. The likeliest token is first in line."""
        beyond = uniform - (chance := math.exp(self.logprob))
        if beyond <= 0 or not self.temperature:
            return self.likeliest, self.logprob
        logprobs = (self.logits.float() / self.temperature).log_softmax(-1)
        others = logprobs.exp()
        others[self.likeliest] = 0
        cumulative = others.cumsum(0)
        # A share in (0, 1] never lands on a token of zero probability.
        token = int(torch.searchsorted(cumulative, beyond / (1 - chance) * cumulative[-1]))
        return token, logprobs[token].item()


def odds_of(logits: Tensor, temperatures: list[float]) -> list[Odds]:
    """At temperature 0, log-probabilities are the model's own."""
    scales = torch.tensor([[temperature or 1.0] for temperature in temperatures], device=logits.device)
    size = len(logits) if logits.is_cuda else max(_CPU_CACHE_LOGITS // logits.shape[1], 1)
    blocks = zip(logits.split(size), scales.split(size), strict=True)
    best = [(block.float() / scale).log_softmax(-1).max(-1) for block, scale in blocks]
    logprobs, tokens = (torch.cat(parts).tolist() for parts in zip(*best, strict=True))
    return list(map(Odds, map(torch.clone, logits), temperatures, tokens, logprobs))
