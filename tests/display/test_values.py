from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from django.utils.html import strip_tags
from django.utils.safestring import mark_safe
from hypothesis import given, settings
from hypothesis import strategies as st

from agentflow.display import conversation, diff, words
from agentflow.display.values import Painter


def paint(value):
    return Painter(str).paint(value)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Decimal("12400.50"), "12,400.50"),
        (Decimal("-0.000001"), "-0.000001"),
        (Decimal("1E+999999"), "1E+999999"),
        (2030, "2030"),
        (False, "No"),
        (None, "None"),
        ([], "Empty"),
        (date(2030, 3, 1), "March 1, 2030"),
        (datetime(2030, 3, 1, 9, 5, tzinfo=UTC), "March 1, 2030, 9:05 a.m. UTC"),
        ("a\x00b", "a␀b"),
    ],
)
def test_values_read_as_people_write_them(value, text):
    assert strip_tags(paint(value)) == text


def test_records_of_one_shape_become_a_table():
    html = paint([{"unit_price": 1}, {"unit_price": 2}])
    assert (html.count("<tr>"), html.count("Unit price")) == (3, 1)


def test_keys_that_would_read_alike_are_both_shown():
    assert strip_tags(paint({"total": 1, "Total": 2})).count("otal") == 2


def test_markup_stays_text_wherever_it_sits():
    tag = mark_safe("<i>")
    painted = paint({tag: [tag, [{tag: tag}]]}) + Painter(str).change("a <i>", "<i> b")
    assert "<i>" not in painted
    assert painted.count("&lt;i&gt;") >= 5


def test_a_long_list_says_how_much_is_left_out():
    assert "9,501 more not shown" in paint(list(range(10_000)))


def spell(pieces, without):
    return "".join(text for kind, text in pieces if kind != without)


@settings(max_examples=200, deadline=None, database=None)
@given(st.text("ab \n"), st.text("ab \n"))
def test_a_diff_spells_both_texts(old, new):
    pieces = diff.by_word(old, new)
    assert (spell(pieces, "added"), spell(pieces, "removed")) == (old, new)


def test_a_small_change_in_a_huge_text_is_still_found_by_word():
    old = "word " * 100_000
    pieces = diff.folded(diff.by_word(f"{old}cheap {old}", f"{old}dear {old}"))
    assert [piece for piece in pieces if piece[0] in ("added", "removed")] == [
        ("removed", "cheap "),
        ("added", "dear "),
    ]
    assert len(spell(pieces, "")) < 300


def test_stored_values_differ_by_type_and_not_by_nan():
    before, after = {"a": 1, "b": float("nan"), "c": None}, {"a": True, "b": float("nan")}
    assert diff.changed_keys(before, after) == ["a", "c"]


@pytest.mark.parametrize(
    "plain", [["hello"], [{"role": "user", "content": "Hi", "amount": 5}], [{"role": "x"}], "text"]
)
def test_another_graphs_messages_are_not_taken_for_a_conversation(plain):
    assert conversation.read("messages", plain) is None


def test_costs_and_spans_are_short_but_not_misleading():
    assert [words.cost(Decimal(text)) for text in ("1200", "0.0006950000")] == ["1,200.00", "0.000695"]
    spans = [words.span(seconds) for seconds in (-1, 0.25, 3.14, 125, 7300, 90_000)]
    assert spans == ["<1 ms", "250 ms", "3.1 s", "2 min", "2 h 1 min", "1 d 1 h"]
