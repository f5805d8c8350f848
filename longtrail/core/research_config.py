"""The settings of the research loop. docs/research.md describes them."""

from typing import Annotated

from pydantic import Field, PositiveInt

from longtrail.core.config_types import LlmConfig, Section, Share, Source

_OPEN_TO_ALL = ("reddit.com", "quora.com", "x.com", "facebook.com", "medium.com", "zhihu.com", "blogspot.com")


class ResearchConfig(Section):
    """See [the research loop](research.md)."""

    enabled: bool = False
    """The evidence store, the ledger and `finish`. The other keys need it."""
    context_updates: bool = True
    """The agent [rewrites its own context](research.md#context-updates)."""
    outer_loop: bool = True
    """Answers are [audited](research.md#the-outer-loop), and sent back if they have gaps."""
    update_at: Annotated[float, Field(ge=0.3, le=0.95)] = 0.75
    """The share of the context that results may fill. The rest is kept for writing an update."""
    max_rounds: PositiveInt = 5
    """Rounds in an episode."""
    max_turns: PositiveInt = 300
    """Turns in an episode, over all its rounds."""
    max_tokens: PositiveInt = 500_000
    """The sum of an episode's contexts."""
    auditor: LlmConfig | None = None
    """Audits answers. Without one, the policy does."""
    threshold: Share = 0.5
    """The least confidence that is accepted. It is not calibrated for your model."""
    dev_data: Source | None = None
    """Questions on which evaluation calibrates the threshold for each model."""
    authority: dict[str, Share] = dict.fromkeys(("gov", "edu", "wikipedia.org"), 1.0) | dict.fromkeys(
        _OPEN_TO_ALL, 0.5
    )
    """Weights by domain, as in `'research.authority={nature.com: 1, blog.example: 0.3}'`. Yours replace the
    built-in table."""

    @property
    def updates(self) -> bool:
        return self.enabled and self.context_updates
