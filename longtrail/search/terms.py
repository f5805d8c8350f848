"""Terms and BM25, the same for the index and for the parts of a page."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

UNSPACED = "\u3041-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
"""Chinese and Japanese letters, for a character class."""
ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.regex(r"\w+"))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)
_RUN = re.compile(f"[{UNSPACED}]+")
_K1, _B = 1.2, 0.75


def spaced(text: str) -> str:
    """Ready for `ANALYZER`. Chinese has no spaces, so each character and each pair of them is a word."""
    if text.isascii():
        return text
    return _RUN.sub(_characters_and_pairs, unicodedata.normalize("NFKC", text))


def terms(text: str) -> list[str]:
    return ANALYZER.analyze(spaced(text))


def phrase(text: str) -> str:
    """One is `in` another where its words come there in a row."""
    return " ".join(["", *ANALYZER.analyze(_RUN.sub(lambda run: f" {' '.join(run[0])} ", text)), ""])


class Bm25:
    def __init__(self, texts: Sequence[str]) -> None:
        self._counts = [Counter(terms(text)) for text in texts]
        lengths = [counts.total() for counts in self._counts]
        average = sum(lengths) / len(lengths) if any(lengths) else 1
        self._damping = [_K1 * (1 - _B + _B * length / average) for length in lengths]

    def scores(self, query: str) -> list[float]:
        scores = [0.0] * len(self._counts)
        for term in dict.fromkeys(terms(query)):
            holders = [(at, counts[term]) for at, counts in enumerate(self._counts) if term in counts]
            rarity = math.log(1 + (len(scores) - len(holders) + 0.5) / (len(holders) + 0.5))
            for at, count in holders:
                scores[at] += rarity * count * (_K1 + 1) / (count + self._damping[at])
        return scores


def best_first(scores: Sequence[float]) -> list[int]:
    """The earlier place wins a tie."""
    return sorted(range(len(scores)), key=lambda at: -scores[at])


def _characters_and_pairs(run: re.Match[str]) -> str:
    letters = run[0]
    return f" {' '.join(letters)} {' '.join(map(str.__add__, letters, letters[1:]))} "
