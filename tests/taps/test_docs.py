"""The examples of docs/questions.md, on the model that they name."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.engine
@pytest.mark.full
def test_the_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    first, *rest = re.findall(r"```python\n(.*?)```", Path("docs/questions.md").read_text(), re.DOTALL)
    exec(first, names := {})
    with names["engine"]:
        exec("\n".join(rest), names)
    assert names["yes"] > 0.5 > names["no"] and -10 < names["score"] < 0
    assert names["record"].grid("a").shape == (9, 8, 8)
