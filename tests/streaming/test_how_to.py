from tests.deployments.fakes import ColorBackend, png
from tests.docs.pages import blocks


def test_the_page_s_examples_run(server, tmp_path, monkeypatch):
    server.configure(ColorBackend())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in "ab":
        (tmp_path / f"photos/{name}.png").write_bytes(png())
    (tmp_path / "labels.csv").write_text("image,label\nphotos/a.png,cat\nphotos/b.png,dog\n")
    names = {}
    exec(
        "\n".join(blocks("docs/how-to/stream.md", "python")).replace("http://127.0.0.1:8000", server.url),
        names,
    )
    assert (
        names["epoch"] == 2 and names["rows"].shape == (64, 8) and len(names["low"]) == len(names["tokens"])
    )
    assert names["by_label"].count == {"cat": 32, "dog": 32} and not names["steering"].any()
    assert names["directions"].shape == (8, 8) and list(names["examples"]) == [3, 7]
