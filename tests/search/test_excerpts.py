import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtrail.search.excerpts import best_sentences, chunks, first_words
from longtrail.search.terms import Bm25

TEXT = st.text("abA .\n!", max_size=300)


@given(TEXT, st.integers(1, 20))
def test_chunks_hold_every_word_in_order_within_the_limit(text, limit):
    parts = [chunk.split() for chunk in chunks(text, limit)]
    assert [word for words in parts for word in words] == text.split()
    assert all(0 < len(words) <= limit for words in parts)


@given(st.text(max_size=200), st.integers(1, 20))
def test_chunks_lose_no_character_of_any_script(text, limit):
    assert "".join("".join(chunks(text, limit)).split()) == "".join(text.split())


@given(TEXT, st.text("ab ", max_size=9), st.integers(1, 20))
def test_a_snippet_is_the_pages_own_words_within_the_limit(text, query, limit):
    words, page = best_sentences([(0, text)], query, limit).split(), iter(text.split())
    assert bool(text.split()) <= len(words) <= limit
    assert all(word in page for word in words)


def test_a_sentence_survives_initials_and_wrapped_lines():
    wanted = "The mayor of the town for most of those long years was Dr. Ada\nK. Lovelace of St. Ives."
    text = f"Heading\nNothing here at all.\n{wanted} Nor here."
    assert best_sentences([(0, text)], "mayor", 19) == " ".join(wanted.split())


def test_chinese_gets_sentences_and_as_much_room_as_english():
    text = "今天天气很好。" * 50 + "市长是王小明。" + "这里没有别的。" * 50
    assert best_sentences([(0, text)], "市长是谁", 4) == "市长是王小明。"
    assert len(first_words("字" * 500, 60)) == 120


def test_the_passage_that_a_model_put_first_is_shown_though_it_shares_no_word():
    passages = [(7, "She leads the council."), (2, "Rain fell all week.")]
    assert best_sentences(passages, "mayor", 4) == "She leads the council."
    assert best_sentences(passages, "mayor", 8) == "Rain fell all week. She leads the council."


def test_bm25_is_the_usual_formula():
    expected = math.log(1 + 2.5 / 1.5) * 2 * 2.2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2))
    assert Bm25(["tea tea cup", "cup", "cup pot"]).scores("Teas") == pytest.approx([expected, 0, 0])
