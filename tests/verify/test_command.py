import pytest

from vlmtap.cli import main


@pytest.mark.parametrize(
    "words, message",
    [
        (["absent.jpg"], "cannot read absent.jpg"),
        (["empty.jpg"], "empty.jpg: the image file is empty"),
        (["--tap", "final:mean"], "name the tokens before the pool"),
        (["--max-new-tokens", "-1"], "max_new_tokens"),
    ],
)
def test_bad_usage_is_refused_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jpg").touch()
    assert main(["verify", "--model", str(tmp_path), *words]) == 2
    assert message in capsys.readouterr().err
