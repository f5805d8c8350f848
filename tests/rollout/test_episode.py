import asyncio

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longtrail.core.config import AgentConfig
from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.records import Demonstration, Message, Stop
from longtrail.core.search_config import SearchConfig
from longtrail.rollout.episode import ANSWER_NOW, run_episode
from longtrail.rollout.tools import Toolbox, check_tool_names
from longtrail.search.service import SearchService
from longtrail.train.demonstrations import to_trajectory
from longtrail.train.samples import sft_samples
from tests.support import QUESTION, Script, agent_for, answering, calling, searching


async def test_the_learner_gets_the_sampled_ids_even_where_encoding_their_text_differs(chat, toolbox, world):
    text = chat.decode(chat.reply(searching(world[0].title))[:-1])
    letter_by_letter = [
        *(token for letter in text for token in chat.tokenizer.encode(letter)),
        chat.end_of_turn,
    ]
    assert letter_by_letter != chat.tokenizer.encode(chat.decode(letter_by_letter))
    policy = Script(chat, letter_by_letter, answering("Ada"))

    trajectory = await run_episode(agent_for(policy, chat, toolbox), QUESTION, "r")

    (sample,), final = sft_samples([trajectory], 0), chat.reply(answering("Ada"))
    assert sample.ids.tolist() == policy.requests[1].prompt + final
    assert sample.ids[sample.trained].tolist() == letter_by_letter + final
    assert world[0].text in chat.decode(sample.ids.tolist())
    assert (trajectory.stop, trajectory.answer) == (Stop.ANSWERED, "Ada")


async def test_sft_and_a_rollout_give_the_same_ids(chat, toolbox, world):
    two_calls = Message("assistant", "", "Both.", searching(world[0].title).calls + searching("zzz").calls)
    agent = agent_for(
        Script(chat, two_calls, searching("x"), answering("Ada", "So.")), chat, toolbox, True, max_turns=2
    )
    rollout = await run_episode(agent, QUESTION, "r")
    first, second, third = rollout.steps
    results = [Message("tool", result.text) for result in first.results]
    messages = (
        *agent.interface.ask(QUESTION.text),
        first.message,
        *results,
        second.message,
        ANSWER_NOW,
        third.message,
    )
    assert len(results) == 2
    assert to_trajectory(Demonstration(QUESTION, messages), chat).segments == rollout.segments


@pytest.mark.parametrize(
    ("limits", "stop"),
    [
        ({"max_turns": 3}, Stop.TURNS),
        ({"turn_tokens": 5}, Stop.TURN_TOKENS),
        ({"context_tokens": 300}, Stop.CONTEXT),
    ],
)
async def test_in_training_a_limit_ends_the_episode_unanswered(chat, toolbox, limits, stop):
    trajectory = await run_episode(
        agent_for(Script(chat, searching("x")), chat, toolbox, **limits), QUESTION, "r"
    )
    assert (trajectory.stop, trajectory.answer, trajectory.lost) == (stop, None, False)


async def test_in_evaluation_a_full_context_leaves_room_to_answer(chat, toolbox):
    class Obedient(Script):
        async def generate(self, request):
            told = ANSWER_NOW.content in chat.decode(request.prompt)
            return await Script(chat, answering("Ada") if told else searching("x")).generate(request)

    trajectory = await run_episode(
        agent_for(Obedient(chat), chat, toolbox, True, context_tokens=400), QUESTION, "r"
    )
    assert (trajectory.stop, trajectory.answer) == (Stop.CONTEXT, "Ada")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 400), st.integers(1, 60), st.integers(1, 5), st.booleans())
def test_no_request_passes_a_limit(chat, toolbox, context, turn_tokens, max_turns, evaluating):
    policy = Script(chat, searching("mayor"))
    limits = {"context_tokens": context, "turn_tokens": turn_tokens, "max_turns": max_turns}
    asyncio.run(run_episode(agent_for(policy, chat, toolbox, evaluating, **limits), QUESTION, "r"))
    assert len(policy.requests) <= max_turns + evaluating
    for request in policy.requests:
        assert 0 < request.max_tokens <= min(turn_tokens, context - len(request.prompt))


async def test_a_stalled_or_failed_policy_loses_the_episode(chat, toolbox):
    class Stalled(Script):
        async def generate(self, request):
            await asyncio.Event().wait()

    stalled = await run_episode(agent_for(Stalled(chat), chat, toolbox, deadline_seconds=0.01), QUESTION, "r")
    failed = await run_episode(agent_for(Script(chat, OutageError("down")), chat, toolbox), QUESTION, "r")
    assert (stalled.stop, failed.stop, failed.failure) == (Stop.DEADLINE, Stop.OUTAGE, "down")
    assert stalled.lost and failed.lost


async def test_a_search_outage_loses_the_episode(chat, toolbox, index, monkeypatch):
    async def down(query, count):
        raise OutageError("down")

    monkeypatch.setattr(index, "search", down)
    policy = Script(chat, searching("x"), answering("Bob"))
    trajectory = await run_episode(agent_for(policy, chat, toolbox), QUESTION, "r")
    assert (trajectory.stop, trajectory.lost_to, trajectory.answer) == (Stop.OUTAGE, "tool", None)


async def test_an_episode_and_its_cache_are_as_old_as_its_first_turn(chat, toolbox):
    def during_an_update(request):
        policy.version += 1
        return searching("x")

    policy = Script(chat, during_an_update, answering("Ada"))
    policy.version = 3
    trajectory = await run_episode(agent_for(policy, chat, toolbox), QUESTION, "r")
    assert trajectory.weights_version == 3
    assert [request.weights_version for request in policy.requests] == [3, 3]


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (Message("assistant", call_error="broken"), "broken"),
        (calling("google", query="x"), "The tools are search, browse"),
        (calling("search", q="x"), '"query" must be'),
        (calling("search", query=["x"] * 17), "1 to 16"),
        (calling("browse", url="u", goal=3), '"goal" must be'),
        (Message("assistant", calls=searching("x").calls * 17), "at most 16"),
    ],
)
async def test_a_bad_call_is_told_what_to_change(toolbox, message, advice):
    (result,) = await toolbox.respond(message)
    assert result.refused and advice in result.text


async def test_evidence_leaves_out_the_echo_of_a_query(toolbox, world):
    (result,) = await toolbox.respond(searching([world[0].title, "Xyzzy"]))
    assert "Xyzzy" in result.text and "Xyzzy" not in result.evidence
    assert world[0].text in result.evidence


async def test_other_tool_names_are_refused_until_mapped(index, cache, world):
    with pytest.raises(LongtrailError, match=r"agent\.tool_names\.visit=browse"):
        check_tool_names(["search", "visit"], AgentConfig())
    mapped = AgentConfig(tool_names={"visit": "browse"})
    check_tool_names(["search", "visit"], mapped)
    toolbox = Toolbox(mapped, SearchService([index], cache, SearchConfig()))
    (result,) = await toolbox.respond(calling("visit", url=[world[0].url], goal="x"))
    assert world[0].text in result.text
