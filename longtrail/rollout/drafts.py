"""Guess a turn's next tokens from what the policy wrote before. A wrong guess costs only time."""

from collections.abc import Collection, Sequence

from cachetools import LRUCache

LOOKBACK = 3
_SHORTER_MATCH_TRUST = 0.7


class Habits:
    def __init__(self) -> None:
        self._next = LRUCache[tuple[int, ...], tuple[int, int]](2**16)
        """For a few tokens: how many times in a row the same one has followed them, and which."""

    def note(self, recent: Sequence[int], token: int) -> None:
        for key in _endings(recent):
            streak, usual = self._next.get(key, (0, token))
            self._next[key] = (streak + 1 if usual == token else 1, token)

    def draft(
        self, recent: Sequence[int], limit: int, stop_ids: Collection[int], least_chance: float
    ) -> list[int]:
        draft: list[int] = []
        chance = 1.0
        while len(draft) < limit:
            if not (known := [key for key in _endings([*recent, *draft]) if key in self._next]):
                break
            streak, token = self._next[key := max(known, key=len)]
            chance *= streak / (streak + 1) * (1 if len(key) == LOOKBACK else _SHORTER_MATCH_TRUST)
            if chance < least_chance or token in stop_ids:
                break
            draft.append(token)
        return draft


def _endings(tokens: Sequence[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[-length:]) for length in range(1, LOOKBACK + 1)}
