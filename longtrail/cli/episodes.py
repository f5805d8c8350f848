"""An episode's events and its outcome, for the terminal."""

import json

from rich.text import Text

from longtrail.core.matching import SearchableText
from longtrail.core.records import Json, Message, Trajectory
from longtrail.core.research import FINISH, UPDATE, Attempt
from longtrail.core.terminal import console, printable
from longtrail.rollout.episode import Event

_LINE = 160
_MARKS = {"supported": ("+", "green"), "contradicted": ("x", "red")}


def _print(text: str, style: str = "") -> None:
    console.print(Text(printable(text), style))


def show_event(event: Event, full: bool) -> None:
    def short(text: str) -> str:
        line = " ".join(text.split())
        return text if full else line if len(line) <= _LINE else f"{line[:_LINE]}..."

    if isinstance(event, Attempt):
        _show_ledger(event)
    elif not isinstance(event, Message):
        _print(f"\n== New context ==\n{event or 'It starts again from the question.'}\n", "magenta")
    elif event.role == "assistant":
        for said in filter(None, (event.reasoning, event.content)):
            _print(short(said), "italic")
        for call in event.calls:
            # The state and the ledger follow, in a form that is easier to read.
            shown = full or call.name not in (FINISH, UPDATE)
            _print(f"> {call.name} {json.dumps(call.arguments, ensure_ascii=False) * shown}", "bold cyan")
    else:
        blocks = event.content.split("\n\n")
        for block in blocks if full or len(blocks) <= 10 else blocks[:1]:
            _print(f"  {short(block)}", "dim" if event.role == "tool" else "yellow")


def _show_ledger(attempt: Attempt) -> None:
    _print(f"\n== Ledger{', audited' * attempt.audited} ==", "bold")
    for entry in attempt.ledger:
        mark, style = _MARKS.get(entry.status, ("?", "yellow"))
        ids = " ".join(f"[{citation.id}]" for citation in entry.evidence)
        note = attempt.gaps.get(entry.id) or entry.status.replace("_", " ")
        _print(f"{mark} {entry.id} {entry.statement} ({note}) {ids}", style)
    for claim in attempt.unsupported:
        _print(f"x Unsupported claim: {claim.claim}", "red")
    parts = (
        f"{name} {'unknown' if part is None else f'{part:.2f}'}" for name, part in attempt.factors.items()
    )
    _print(f"Confidence {attempt.confidence:.2f}: {', '.join(parts)}\nDecision: {attempt.decision}\n", "bold")


def outcome_of(trajectory: Trajectory) -> Json:
    outcome: Json = {"answer": trajectory.answer, "stop": trajectory.stop, "turns": len(trajectory.steps)}
    if not (dossier := trajectory.research) or not (best := dossier.best):
        # Nothing is cited, so these are only the pages that show the answer.
        pages = (page for step in trajectory.steps for result in step.results for page in result.pages)
        answer = trajectory.answer or ""
        showing = {p.url: p.title for p in pages if SearchableText(f"{p.title} {p.text}").has_name(answer)}
        return outcome | {
            "sources": [{"url": url, "title": title, "quotes": []} for url, title in showing.items()]
        }
    sources: dict[str, Json] = {}
    for citation in (c for entry in best.ledger if entry.status == "supported" for c in entry.evidence):
        piece = dossier.evidence[citation.id]
        source = sources.setdefault(
            piece.url or piece.id, {"url": piece.url, "title": piece.title, "quotes": []}
        )
        source["quotes"] += [citation.quote] * (citation.quote not in source["quotes"])
    return outcome | {
        "accepted": best.decision == "accept",
        "audited": best.audited,
        "confidence": best.confidence,
        "factors": best.factors,
        "open": [entry.statement for entry in best.ledger if entry.id in best.gaps],
        "rounds": len(dossier.attempts),
        "sources": list(sources.values()),
    }


def outcome_in_words(outcome: Json) -> str:
    lines = [f"Answer: {outcome['answer'] or 'none'}"]
    if "confidence" in outcome:
        verdicts = (f"{'not ' * (not outcome[name])}{name}" for name in ("accepted", "audited"))
        lines.append(f"Confidence: {outcome['confidence']:.2f}, {', '.join(verdicts)}")
        lines += [f"Not shown: {statement}" for statement in outcome["open"]]
    lines.append("Sources:" if outcome["sources"] else "Sources: none")
    for source in outcome["sources"]:
        lines += [f"- {source['title']} ({source['url']})", *(f'  "{quote}"' for quote in source["quotes"])]
    return "\n".join(lines)
