import PIL.Image
import pytest

from tests.tiny import build, picture
from vlmtap.cli import main
from vlmtap.verify import hooks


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


@pytest.mark.engine
@pytest.mark.full
def test_only_the_layer_that_is_off_by_one_fails(tmp_path, monkeypatch, capfd):
    image = tmp_path / "picture.png"
    PIL.Image.fromarray(picture(400, 300)).save(image)
    locate = hooks.locate
    monkeypatch.setattr(
        hooks, "locate", lambda model, name: locate(model, "layer.2" if name == "layer.1" else name)
    )

    assert main(["verify", "--model", str(build("llava", tmp_path / "llava")), str(image)]) == 1
    lines = capfd.readouterr().out.splitlines()
    failed = [line.split()[0] for line in lines if "MISMATCH" in line]
    assert failed == ["layer.1:all", "layer.1:image:mean", "layer.1:text/sample8+l2"]
    assert lines[-1] == "3 of 26 checks fail."
