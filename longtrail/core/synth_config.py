"""The settings of `synth` and `teach`. docs/synthesis.md describes them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from longtrail.core.config_types import LLM_OPERATION, LlmConfig, Section, Share, Source, Sources

Nodes = Annotated[int, Field(ge=1, le=24)]
Difficulty = Literal["easy", "medium", "hard"]


class PaidLlmConfig(LlmConfig):
    """An [LLM](#llm) with a [budget](synthesis.md#cost-budgets-and-resuming) over the life of `out`. It has
    the same keys, with these changed or added."""

    timeout_seconds: PositiveFloat = 600
    # Reasoning models refuse a temperature, and a teacher's tries must differ.
    options: dict[str, Any] = Field(default_factory=dict)
    input_price: NonNegativeFloat | None = None
    """For a million tokens, in any currency."""
    output_price: NonNegativeFloat | None = None
    """For a million tokens, in the same currency."""
    max_cost: NonNegativeFloat | None = None
    """The most to spend. It needs both prices."""
    max_calls: Annotated[int, Field(ge=0)] | None = None
    """The most calls to make. With neither limit set, 10,000."""

    def cost(self, tokens_in: float, tokens_out: float) -> float:
        return (tokens_in * (self.input_price or 0) + tokens_out * (self.output_price or 0)) / 1e6

    @model_validator(mode="after")
    def _priced(self) -> Self:
        prices = (self.input_price, self.output_price)
        if None in prices and (self.max_cost is not None or prices != (None, None)):
            raise ValueError("a cost needs both input_price and output_price, for a million tokens")
        return self


PAID_OPERATION = (*LLM_OPERATION, "input_price", "output_price", "max_cost", "max_calls")


@dataclass(frozen=True)
class Shape:
    min_nodes: int
    max_nodes: int
    depth: int
    """Links from the root to a leaf."""
    branching: int
    named: bool = False
    """The leaves are named, and each page names the next."""


class SynthConfig(Section):
    """See [making training data](synthesis.md)."""

    enabled: bool = True
    """If false, a stage with no data of yours is an error, not a reason to generate some."""
    source: Literal["corpus", "encyclopaedia"] | None = None
    """The pages to ask about. Unset: the corpus if there is one and no `grpo.data`."""
    count: Annotated[int, Field(ge=10, le=200_000)] = 1000
    """Questions in all. The encyclopaedia has about as many pages."""
    difficulty: Difficulty | None = None
    """Unset: `medium` from a corpus, `easy` from the encyclopaedia."""
    max_hops: Annotated[int, Field(ge=1, le=3)] = 3
    """Easy questions have 1 to this many hops, in equal shares."""
    nodes: Annotated[
        tuple[Nodes, Nodes] | None, BeforeValidator(lambda x: (x, x) if isinstance(x, int | str) else x)
    ] = None
    """Entities in a question: one number, or `[fewest, most]`. Unset: by difficulty."""
    depth: PositiveInt | None = None
    """The most links from the root to a leaf. Unset: by difficulty, or deeper if `nodes` needs it."""
    branching: PositiveInt | None = None
    """The most children of a node. Unset: by difficulty."""
    sft_share: Share = 0.2
    """The teacher's share of roots and questions."""
    eval_share: Share = 0.3
    """Evaluation's share. GRPO gets what these two leave."""
    exclude: Sources = ()
    """Question files to avoid, beside `eval.data`."""
    llm: PaidLlmConfig | None = None
    """Writes the questions. Without one, rules do."""

    def shape(self, from_corpus: bool) -> Shape:
        shape = {
            "easy": Shape(1, self.max_hops, self.max_hops - 1, 1, named=True),
            "medium": Shape(3, 6, 3, 2),
            "hard": Shape(12, 16, 5, 3),
        }[self.difficulty or ("medium" if from_corpus else "easy")]
        low, high = self.nodes or (shape.min_nodes, shape.max_nodes)
        branching, depth = self.branching or shape.branching, self.depth or shape.depth
        # A preset's depth gives way to the size that is asked for.
        while not self.depth and sum(branching**level for level in range(depth + 1)) < high:
            depth += 1
        return replace(shape, min_nodes=low, max_nodes=high, depth=depth, branching=branching)

    def split(self, count: int) -> dict[str, int]:
        sft = round(count * self.sft_share)
        held_out = min(round(count * self.eval_share), count - sft)
        return {"sft": sft, "grpo": count - sft - held_out, "eval": held_out}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sft_share + self.eval_share > 1:
            raise ValueError("synth.sft_share and synth.eval_share add up to more than 1")
        if self.nodes and self.nodes[0] > self.nodes[1]:
            raise ValueError("synth.nodes is a number, or [fewest, most]")
        return self


class TeachConfig(Section):
    llm: PaidLlmConfig | None = None
    """The [teacher](synthesis.md#teachers). Without one, a script teaches."""
    data: Source | None = None
    """Your own questions, for an LLM teacher. Unset: generated."""
    tries: PositiveInt = 4
    """An LLM's tries of a question."""
    keep: PositiveInt = 1
    """The runs to keep of those tries."""
    max_turns: PositiveInt = 100
    """In place of `agent.max_turns`."""
    context_tokens: PositiveInt = 32768
    """In place of the agent's limits on a context and a turn. With context updates or dropped results, the
    agent's still hold."""
    reasoning: bool = True
    """Each turn has reasoning. If false, none has."""
    ledger: bool = True
    """In the research loop, the script writes structured updates and a ledger. If false, its updates are
    plain strings."""
    long_calls: PositiveInt = 10
    """Runs with fewer tool calls are short."""
    short_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The largest share of short runs. Unset: all are kept."""
    vet: bool = False
    """Leave out the GRPO and evaluation questions that the teacher never solves."""

    @model_validator(mode="after")
    def _can_be_taught(self) -> Self:
        if self.data and not self.llm:
            raise ValueError(
                "teach.data needs teach.llm, as the scripted teacher solves only generated questions"
            )
        return self
