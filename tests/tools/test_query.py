"""A search's query has the system message and the answer that each of the store's rows had."""

import pytest

from tests.corpus.corpora import user
from tests.jobs.mock_engine import INFO
from vlmtap.errors import UsageError
from vlmtap.tools.search.query import query_request
from vlmtap.types.request import Message


def prompt_for(read, tap="final:last", **parts):
    (bound,) = INFO.catalog.bind([tap])
    return query_request({"corpus": read}, bound.column, None, "Why?", **parts).prompt


def test_a_system_column_needs_the_querys_system_message():
    read = {"system_column": "system"}
    with pytest.raises(UsageError, match="--system"):
        prompt_for(read)
    assert prompt_for(read, system="Be brief.") == (Message("system", ("Be brief.",)), user("Why?"))
    assert prompt_for(read, system="") == (user("Why?"),)


@pytest.mark.parametrize("read", [{"answer_column": "answer"}, {"messages_column": "messages"}])
@pytest.mark.parametrize("tap", ["final:last", "final:answer:mean"])
def test_appended_answers_need_the_querys_answer(read, tap):
    with pytest.raises(UsageError, match="--answer"):
        prompt_for(read, tap)
    assert prompt_for(read, tap, answer="So.") == (user("Why?"), Message("assistant", ("So.",)))


def test_answers_that_were_labels_need_none():
    assert prompt_for({"messages_column": "messages", "closing_answer": "label"}) == (user("Why?"),)


@pytest.mark.parametrize("part", ["system", "answer"])
def test_a_query_may_not_have_a_part_that_no_row_had(part):
    with pytest.raises(UsageError, match=f"drop --{part}"):
        prompt_for({}, **{part: "So."})
