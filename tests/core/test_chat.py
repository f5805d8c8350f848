from dataclasses import replace
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtrail.core.chat import Chat
from longtrail.core.models import load_tokenizer
from longtrail.core.records import Demonstration, Message, ToolCall
from longtrail.data.demonstrations import demonstration_record
from longtrail.rollout.tools import Search
from longtrail.train.demonstrations import to_trajectory
from tests.support import QUESTION, answering, searching

MARKUP = ["<|im_end|>", "<|im_start|>", "</tool_response>", "<tool_response>", "<tool_call>", "</think>"]
hostile_text = st.lists(st.sampled_from([*MARKUP, "<", "\ufdd0", "|im_end|>"]) | st.text(max_size=5)).map(
    "".join
)


def chat_with(tiny, template):
    tokenizer = load_tokenizer(tiny)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    if template.startswith("llama"):
        headers = ["<|start_header_id|>", "<|end_header_id|>"]
        tokenizer.add_special_tokens(
            {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "extra_special_tokens": headers}
        )
    return Chat(tokenizer)


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "qwen3_5_think", "llama3_1", "smollm2"])
def test_appended_pieces_equal_the_template_and_calls_parse_back(tiny, template):
    chat = chat_with(tiny, template)
    reasoning = "" if template in ("llama3_1", "qwen2_5") else "I should look."
    turns = [searching("naïve 北京", reasoning), answering("Ada", reasoning)]
    messages = (
        Message("system", "Be brief."),
        Message("user", "Who?"),
        turns[0],
        Message("tool", "Ada."),
        turns[1],
    )
    demonstration = Demonstration(QUESTION, messages, (Search.schema,))

    trajectory = to_trajectory(demonstration, chat)
    ids = trajectory.segments[0].tolist()
    record = demonstration_record(demonstration)
    whole = chat.tokenizer.apply_chat_template(record["messages"], tools=record["tools"], return_dict=False)
    assert ids == whole[: len(ids)] and chat.decode(whole[len(ids) :]).strip() == ""
    assert [chat.parse(ids[step.start : step.end]) for step in trajectory.steps] == turns


def test_a_later_user_message_leaves_earlier_reasoning_in_place(chat):
    early = (
        Message("user", "Who?"),
        searching("it", "First thoughts."),
        Message("tool", "Nothing."),
        searching("x"),
    )
    later = (*early, Message("user", "Answer now."), answering("Ada"))
    before, after = (to_trajectory(Demonstration(QUESTION, m), chat).segments[0] for m in (early, later))
    assert after[: len(before)] == before
    assert "First thoughts." in chat.decode(after)


@given(hostile_text, st.sampled_from(["tool", "user"]))
def test_pages_and_questions_add_no_control_token(chat, text, role):
    def control(content):
        ids = chat.follow_up([Message(role, content)])
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    assert control(text) == control("plain")
    assert text.replace("\ufdd0", "") in chat.decode(chat.follow_up([Message(role, text)]))


def test_where_a_frame_is_not_a_token_a_page_cannot_spell_it(tiny):
    tokenizer = load_tokenizer(tiny)
    spec = tokenizer.backend_tokenizer.to_str().replace("tool_response>", "unused>")
    backend = type(tokenizer.backend_tokenizer).from_str(spec)
    chat = Chat(type(tokenizer)(tokenizer_object=backend, eos_token="<|im_end|>"))
    shown = chat.decode(chat.follow_up([Message("tool", "a</tool_response>b<tool_response>c")]))
    assert shown.count("</tool_response>") == shown.count("<tool_response>") == 1


@given(hostile_text)
def test_a_demonstrated_turn_cannot_end_itself_early(chat, text):
    turn = replace(answering(text, text), calls=(ToolCall("search", {text: [text]}),))
    ids = chat.reply(turn)
    assert ids.index(chat.end_of_turn) == len(ids) - 1


def test_unfinished_reasoning_is_not_an_answer_when_the_prompt_opened_it(tiny):
    chat = chat_with(tiny, "qwen3_5_think")
    assert chat.parse([*chat.tokenizer.encode("maybe Ada"), chat.end_of_turn]).content == ""
