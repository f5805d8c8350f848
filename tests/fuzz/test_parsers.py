"""Whatever comes in, a parser gives a result or its own kind of refusal."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from longtrail.core.config import AgentConfig, RewardConfig
from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.interface import Interface
from longtrail.core.recipes import load_config, setting_keys
from longtrail.core.records import Stop
from longtrail.core.storage import json_line
from longtrail.data.questions import read_question
from longtrail.data.reading import BadRecordError, Raw
from longtrail.data.trajectories import rollout_conversation, to_trajectory, trajectory_record
from longtrail.rewards.behaviour import behaviour
from longtrail.rewards.scoring import Scorer
from longtrail.rewards.transcripts import sample_rows
from longtrail.rewards.verdicts import PLAIN, Grade, Template
from longtrail.rollout.episode import run_episode
from longtrail.rollout.research.audit import read_audit
from longtrail.rollout.tools import Toolbox
from longtrail.train.tokens import _tokenize
from tests.fuzz.garbage import as_json, spoilt, tagged_texts, texts, values
from tests.rollout.research.library import QUESTION, Library, cite, researcher
from tests.support import Script, answering, searching

fuzzed = settings(suppress_health_check=list(HealthCheck))

_CLAIM = {"claim": "Born there", "evidence": cite("E1", "in Ardal"), "against": ["E2"]}
_ENTRY = {"id": "C1", "statement": "From Ardal", "status": "supported", "since": "2001"} | {
    "evidence": cite("E1", "in Ardal")
}
_REJECTION = {"candidate": "Bo", "reason": "From Brek"}
_ARGUMENTS = {
    "search": {"query": ["ada", "old"]},
    "browse": {"url": "u://long", "goal": "owl"},
    "read_evidence": {"id": "E1", "goal": "born"},
    "update_context": {"findings": [_CLAIM], "constraints": [_ENTRY], "rejected": [_REJECTION], "plan": "On"},
    "finish": {"answer": "Ada Lind", "claims": [_CLAIM], "constraints": [_ENTRY], "confidence": 50},
}
_AUDIT = {"constraints": [{"id": "ANSWER", "status": "contradicted", "reason": "No"}], "missing": ["Won"]}
_KEYS = sorted(
    {"name", "arguments", "function", "quote", "context", "candidates", "required", *_CLAIM, *_ENTRY}.union(
        _AUDIT, *_ARGUMENTS.values()
    )
)
_SOUND_CALLS = st.sampled_from([{"name": name, "arguments": own} for name, own in _ARGUMENTS.items()])
calls = (_SOUND_CALLS | _SOUND_CALLS.flatmap(lambda call: spoilt(call, _KEYS))).map(
    lambda call: f"<tool_call>{as_json(call)}</tool_call>"
)
audits = spoilt(_AUDIT, _KEYS).map(as_json)
turns = st.one_of(calls, calls, audits, tagged_texts, st.lists(calls | tagged_texts, max_size=3).map("".join))


class _Browsable(Library):
    async def browse(self, url, goal):
        return {"url": url, "title": "A page", "text": (await self.search("long"))[0]["snippet"]}


@fuzzed
@given(
    st.lists(turns | st.lists(st.integers(0, 300), min_size=1, max_size=9), min_size=1, max_size=7),
    st.sampled_from([{"enabled": False}, {}, {"context_updates": False}, {"outer_loop": False}]),
    st.sampled_from([400, 8000]),
    st.booleans(),
)
def test_whatever_a_model_writes_its_episode_ends_and_is_scored_and_stored(
    chat, written, research, context, evaluating
):
    ids = [[*(chat.tokenizer.encode(t) if isinstance(t, str) else t), chat.end_of_turn] for t in written]
    limits = {
        "context_tokens": context,
        "max_turns": 8,
        "drop_results": research == {"context_updates": False},
    }
    agent = researcher(Script(chat, *ids), chat, limits, evaluating, max_rounds=2, **research)
    agent = replace(agent, toolbox=Toolbox(AgentConfig(), _Browsable()))
    trajectory = asyncio.run(run_episode(agent, QUESTION, "r/0"))
    assert isinstance(trajectory.stop, Stop) and not trajectory.lost
    assert max(map(len, trajectory.segments)) <= context
    asyncio.run(Scorer(RewardConfig())(trajectory))
    json_line(behaviour([[trajectory]]) | {"samples": sample_rows([[trajectory]], False)}).encode()
    stored = Raw("here", json_line(trajectory_record(trajectory)), True).read(to_trajectory)
    assert (stored.segments, stored.stop, stored.answer) == (
        trajectory.segments,
        trajectory.stop,
        trajectory.answer,
    )


@given(
    tagged_texts,
    spoilt({"reason": "Yes", "correct": False, "attempted": True}, ["correct", "attempted"]),
    tagged_texts,
)
def test_a_verdict_is_what_the_judge_said_or_an_outage(before, verdict, after):
    read_audit(reply := before + as_json(verdict) + after)
    with suppress(OutageError):
        assert Template("", abstains=True).read(reply) in Grade
    with suppress(OutageError):
        assert f'"correct": {json.dumps(PLAIN.read(reply) is Grade.CORRECT)}' in reply


_CALL = {"type": "function", "function": {"name": "search", "arguments": '{"query": "x"}'}}
_RECORDS = [
    {
        "messages": [
            {"role": "system", "content": "Search."},
            {"role": "user", "content": [{"text": "Who?"}]},
            {"role": "assistant", "content": "", "tool_calls": [_CALL], "key_step": True},
            {"role": "tool", "content": "Ada"},
            {"role": "assistant", "content": "<answer>Ada</answer>", "reasoning_content": "So."},
        ],
        "tools": [_CALL],
        "answers": ["Ada"],
        "entities": [{"name": "Ada", "url": "u://a"}],
    },
    {
        "conversations": [
            {"from": "human", "value": "Who?"},
            {"from": "function_call", "value": as_json(_CALL)},
        ]
    },
    {"prompt": "Who?", "response": "<search>x</search><information>Ada</information><answer>Ada</answer>"},
    {"question": "Who?", "output": "Thought: x\nAction: search[x]\nObservation: Ada\nFinal Answer: Ada"},
    {"question": "Who?", "answer": "Ada", "context": [["Ada", ["Her."]]], "supporting_facts": [["Ada", 0]]},
    {"prompt": [{"role": "user", "content": "Who?"}], "reward_model": {"ground_truth": {"target": ["Ada"]}}},
    {"problem": "AAAA", "answer": "AAAA", "canary": "bird", "problem_topic": "Art"},
]
_FIELDS = ["role", "content", "weight", "new_context", "name", "arguments", "text", "title", "url", "value"]
_FIELDS += ["evidence_path", "constraints", "paragraphs", "benchmark", "metadata", "id", "format_version"]
_FIELDS += sorted({name for record in _RECORDS for name in record})
records = st.sampled_from(_RECORDS).flatmap(lambda record: spoilt(record, _FIELDS, texts | tagged_texts))


@fuzzed
@given(records)
def test_a_record_is_read_or_refused_with_its_place(chat, record):
    raw, default = Raw("file:7", as_json(record), True), Interface("S", [], called_tools=["update_context"])
    for read in (
        lambda: read_question(raw, {}),
        lambda: _tokenize(chat, default, raw),
    ):
        try:
            read()
        except BadRecordError as error:
            assert str(error).startswith("file:7: ")


@fuzzed
@given(st.data())
def test_a_stored_rollout_is_read_or_refused_with_its_place(chat, data):
    agent = researcher(Script(chat, searching("ada"), answering("Ada")), chat, max_rounds=1)
    record = json.loads(json_line(trajectory_record(asyncio.run(run_episode(agent, QUESTION, "r/0")))))
    with suppress(BadRecordError):
        Raw("file:7", as_json(data.draw(spoilt(record, _FIELDS))), True).read(rollout_conversation)


_YAML = [
    "[",
    "]",
    "{",
    "}",
    ": ",
    ", ",
    "${",
    "${seed}",
    "${oc.env:",
    "???",
    "null",
    "&a ",
    "*a",
    "!!set ",
    "\\",
]
_YAML += ["2020-01-01", "2020-13-45", "!!binary ", "0x", ".inf", "~", "~nobody", "<<: ", "? ", "a", "1", "//"]
_key_parts = st.sampled_from(sorted({part for key in setting_keys() for part in key.split(".")} | {"0", "-"}))
overrides = st.tuples(
    st.sampled_from(setting_keys())
    | st.lists(_key_parts | st.just(""), min_size=1, max_size=3).map(".".join),
    st.lists(st.sampled_from(_YAML) | texts, max_size=5).map("".join) | values(_FIELDS).map(as_json),
).map("=".join)


@given(st.lists(overrides, min_size=1, max_size=2))
@example(["out=~nobody-at-all/a"])
@example(["agent.tools=[a]", "agent.tools.x=1"])
@example(["agent.tools=[!!bool x]"])
@example(["=" + "9" * 5000])
def test_an_override_gives_a_config_or_an_error_in_words(given_overrides):
    with suppress(LongtrailError):
        json.dumps(load_config(["smoke", *given_overrides]).model_dump(mode="json"))
