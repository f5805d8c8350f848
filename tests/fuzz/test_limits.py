"""Input far past a limit, or shaped to be slow, under a cap on memory and processor time."""

import asyncio
import gzip
import multiprocessing
import resource
from contextlib import suppress

import psutil
import pytest
from aiohttp import web

from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.markup import parse_turn
from longtrail.core.matching import matches, quotes
from longtrail.core.recipes import load_config
from longtrail.data.demonstrations import to_demonstration
from longtrail.data.questions import read_questions
from longtrail.rewards.verdicts import PLAIN, Template
from longtrail.search.excerpts import chunks
from longtrail.search.http import JsonClient
from tests.search.sites import open_site

_MORE_BYTES, _SECONDS = 2**30, 10
_ALIASES = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(30)) + "]"


def capped(function, *arguments):
    """The name and text of what it raises in a process of its own, or else "returned"."""

    def run(connection):
        most = psutil.Process().memory_info().vms + _MORE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
        try:
            function(*arguments)
            connection.send("returned")
        except (LongtrailError, OutageError) as error:
            connection.send(f"refused: {str(error)[:500]}")

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=run, args=(theirs,))).start()
    process.join()
    assert process.exitcode == 0
    return ours.recv()


@pytest.mark.parametrize(
    ("name", "start", "place"),
    [
        ("a.jsonl.gz", '{"question": "Who?", "answer": "Ada"}\n{"question": "', ":2:"),
        ("a.json.gz", '[{"question": "Who?", "answer": "Ada"},\n{"question": "', ":2: record 2:"),
        ("b.json.gz", '{"question": "', ":1:"),
        ("a.csv.gz", "question,answer\n", ":2:"),
    ],
)
def test_a_record_of_ten_gigabytes_is_refused(tmp_path, name, start, place):
    (path := tmp_path / name).write_bytes(gzip.compress(start.encode()) + gzip.compress(b"a" * 10**7) * 1000)
    assert f"{name}{place} the record has not ended" in capped(read_questions, path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_record_nested_a_million_deep_is_refused(tmp_path, name):
    (path := tmp_path / name).write_text("[" * 10**6)
    assert "recursion limit" in capped(read_questions, path)


@pytest.mark.parametrize("value", ["[" * 33 + "]" * 33, "[" * 10**6, "1e999"], ids=len)
def test_arguments_that_could_not_be_stored_are_a_malformed_call(value):
    assert parse_turn(f'<tool_call>{{"name": "a", "arguments": {{"query": {value}}}}}</tool_call>').call_error


@pytest.mark.parametrize("value", ["[" * 10**5, "[" * 300 + "]" * 300, _ALIASES, "[&a [*a]]"], ids=len)
def test_a_setting_that_would_expand_without_end_is_refused(tmp_path, value):
    (path := tmp_path / "mine.yaml").write_text(f"policy: {{vllm_args: {value}}}")
    assert capped(load_config, ["smoke", f"policy.vllm_args={value}"]).startswith("refused")
    assert capped(load_config, ["smoke", str(path)]).startswith("refused")


def test_a_providers_reply_with_no_end_is_refused():
    async def endless(request):
        await (reply := web.StreamResponse()).prepare(request)
        while True:
            await reply.write(b" " * 2**20)

    async def ask():
        async with open_site({"/": endless}) as site:
            await JsonClient("search.serper", 60, 0).request("GET", f"{site.url}/", dict)

    assert "its reply is over 100 MB" in capped(lambda: asyncio.run(ask()))


def _read_every_way(text):
    parse_turn(text), matches(text, ["one"]), quotes(text, text), chunks(text, 96)
    for role in ("assistant", "tool"):
        turns = [("user", "Who?"), ("assistant", "<search>x</search>"), (role, text)]
        for conversation in (turns, [turns[0], ("assistant", text)]):
            to_demonstration({"messages": [{"role": r, "content": content} for r, content in conversation]})
    for rubric in (PLAIN, Template("")):
        with suppress(OutageError):
            rubric.read(f"x{text}x")


@pytest.mark.parametrize(
    "piece",
    [
        "\n",
        " ",
        "1 ",
        "9",
        "one hundred ",
        "万",
        "...",
        "<search>",
        "<tool_call>",
        "\nAction: a[",
        "\ncorrect:",
    ],
)
def test_a_model_that_repeats_itself_for_ten_times_a_turn_is_read_quickly(piece):
    assert capped(_read_every_way, piece * (160_000 // len(piece))) == "returned"
