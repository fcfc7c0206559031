"""Which server a profile's requests would go to. No request is sent."""

import pytest
from botocore.exceptions import InvalidConfigError

from vlmtap.io.s3.connection import ProfileSession, connect
from vlmtap.io.s3.identity import S3Identity

CONFIG = """
[profile bare]
region = eu-west-1
[profile own]
endpoint_url = http://127.0.0.1:1
[profile sectioned]
endpoint_url = http://127.0.0.1:1
services = lab
[profile mistyped]
services = lag
[services lab]
s3 =
  endpoint_url = http://127.0.0.1:2
"""
KEYS = "[{}]\naws_access_key_id = key\naws_secret_access_key = secret\n"
OTHER_BUCKET = "http://127.0.0.1:9"


@pytest.fixture(autouse=True, params=["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def profiles(request, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(CONFIG)
    (tmp_path / "keys").write_text("".join(map(KEYS.format, ("bare", "own", "sectioned", "mistyped"))))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv(request.param, OTHER_BUCKET)


@pytest.mark.parametrize(
    ("profile", "endpoint"),
    [
        (None, OTHER_BUCKET),
        ("bare", "https://s3.eu-west-1.amazonaws.com"),
        ("own", "http://127.0.0.1:1"),
        ("sectioned", "http://127.0.0.1:2"),
    ],
)
def test_a_profile_never_uses_the_endpoint_in_the_environment(profile, endpoint):
    assert connect(S3Identity(profile), 5).meta.endpoint_url == endpoint


def test_nor_does_the_request_that_assumes_its_role():
    assert ProfileSession("bare").create_client("sts").meta.endpoint_url.endswith(".amazonaws.com")
    assert ProfileSession("sectioned").create_client("sts").meta.endpoint_url == "http://127.0.0.1:1"


def test_a_missing_services_section_does_not_mean_aws():
    with pytest.raises(InvalidConfigError, match="services lag"):
        connect(S3Identity("mistyped"), 5)
