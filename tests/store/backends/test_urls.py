import pytest

from vlmtap.errors import UsageError
from vlmtap.store.backends.urls import absolute_url


def test_each_way_to_name_a_place_gives_one_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["run", "./run/", "~/run", "file://run", f"file://{tmp_path}/run", tmp_path / "run"]
    assert set(map(absolute_url, names)) == {str(tmp_path / "run")}
    assert absolute_url("S3://lab@bucket/run/") == "s3://lab@bucket/run"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("gs://bucket/run", "Google Cloud Storage"),
        ("az://container/run", "Azure"),
        ("hf://datasets/a/b", "Hugging Face"),
        ("https://user:SECRET@127.0.0.1/run", "cannot start with https://"),
        ("s3:/bucket/run", "s3://bucket/prefix"),
        ("", "empty"),
    ],
)
def test_other_places_are_refused_by_name(url, cause):
    with pytest.raises(UsageError, match=cause) as error:
        absolute_url(url)
    assert "SECRET" not in str(error.value)
