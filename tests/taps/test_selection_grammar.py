"""How indices, `match`, `box`, `+heads`, `+mergeK` and the compact forms are written and refused."""

import re

import pytest
from transformers import LlavaConfig

from tests.taps.test_parser import catalog_of
from vlmtap.corpus.answer_use import AnswerUse
from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Match, Op, Slice, parse_tap
from vlmtap.taps.shapes import OpSizes, Shape, shape_after


@pytest.fixture(scope="module")
def llava():
    return catalog_of(LlavaConfig(), "LlavaForConditionalGeneration")


@pytest.mark.parametrize(
    ("tap", "recorded", "dtype", "one_row"),
    [
        ("final:7", "final:7", "float32", True),
        ("final:image/3, 7,-1", "final:image/3,7,-1", "bfloat16", False),
        ("final:match['cat']/-1", 'final:match["cat"]/-1', "float32", True),
        ("vision.3:box[0.0, 0, .5, 1]:mean", "vision.3:box[0,0,0.5,1]:mean", "float32", True),
        ("final+half", "final:last+half", "float16", True),
        ("final:all+l2+merge3+int8", "final:all+l2+merge3+int8", "float32", False),
        ("final:all+bits", "final:all+bits", "float32", False),
    ],
)
def test_a_tap_is_recorded_in_one_spelling(llava, tap, recorded, dtype, one_row):
    (bound,) = llava.bind([tap])
    assert (bound.column.tap, bound.column.dtype, bound.column.one_row) == (recorded, dtype, one_row)
    assert parse_tap(recorded) == bound.tap


@pytest.mark.parametrize("text", ["a+b=c", "km/h: [1]", "]", 'say "it\'s"', "x,each", "\\", "猫\n"])
def test_a_matched_text_stays_text(text):
    tap = parse_tap(f"x=layer.0.attention[match[{text!r}]]:match[{text!r}]/0+sum")
    assert (tap.name, tap.queries, tap.selections[0]) == ("x", (Match(text),), Match(text))
    assert parse_tap(str(tap)) == tap


@pytest.mark.parametrize(
    ("tap", "cause"),
    [
        ("final:9,3", "in order: 3,9"),
        ("final:3,3", "each index once"),
        ("final:-1,0", "in order: 0,-1"),
        ("final:7+mean", "only one row"),
        ("final:match[cat]", "in quotes"),
        ('final:match[""]', "one text"),
        ('final:match["a","b"]', "one text"),
        ('final:match["cat"', "in quotes"),
        ('final:generated/match["cat"]', "in the prompt only"),
        ('vision.0:match["cat"]', "spell no text"),
        ("final:box[10,20,100,200]", "not in pixels"),
        ("final:box[0,0,1]", "LEFT,TOP,RIGHT,BOTTOM"),
        ("final:box[0.5,0.5,0.2,0.2]", "not a corner and a size"),
        ("logprob:box[0,0,1,1]", "no probability"),
        ("final+heads[1]", "whole attention heads"),
        ("layer.0.q+head[1,2]", "write +heads[1,2]"),
        ('layer.0.q+heads["a"]', "by number"),
        ("final+half+l2", "comes last"),
        ("final+int8+bits", "comes last"),
        ("final:all+merge3+l2", "put +l2 before it"),
        ("final:all+merge1", "2 or more"),
        ("final+merge3", "only one row"),
        ("final:all+top8+merge3", "+topK"),
    ],
)
def test_a_wrong_tap_is_refused_with_its_cause(llava, tap, cause):
    with pytest.raises(BadRequestError, match=re.escape(cause)):
        llava.bind([tap])


def test_heads_become_their_columns():
    def resolved(op):
        return shape_after(op, Shape(8, "other", False, head_size=2), OpSizes())[0]

    assert resolved(Op("heads", (-1, 1))) == Op("cols", (6, 7, 2, 3))
    assert resolved(Op("heads", span=Slice(1, -1))) == Op("cols", span=Slice(2, 6))
    for wrong, cause in [((4,), "only 4 heads"), ((3, -1), "twice")]:
        with pytest.raises(BadRequestError, match=cause):
            resolved(Op("heads", wrong))


@pytest.mark.parametrize(
    ("tokens", "affected"),
    [("-1", True), ('match["cat"]', True), ("3", False), ("image/-1", False), ("box[0,0,1,1]/-1", False)],
)
def test_a_job_knows_which_selections_an_appended_answer_would_change(tokens, affected):
    assert bool(AnswerUse.of([f"final:{tokens}"], []).affected) == affected
