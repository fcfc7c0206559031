"""Identities, and the ways in which other servers differ from AWS, imitated on moto."""

import boto3
import pytest
from botocore.httpsession import URLLib3Session

from tests.store.backends.test_s3 import refusal
from tests.store.records import MANIFEST, write_shard
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.errors import StoreError, UnavailableError, UsageError
from vlmtap.io.fetch import fetch
from vlmtap.io.s3.client import S3Client
from vlmtap.store import WriteSession, check_writable, open_location, open_store
from vlmtap.store.backends import s3_upload


def named(identity, url):
    return url.replace("s3://", f"s3://{identity}@")


@pytest.fixture
def requests(s3_url, s3_server, tmp_path, monkeypatch):
    """The key and the payer of each request. Only the profiles know where the server is."""
    profile = (
        "[profile {0}]\naws_access_key_id={0}\naws_secret_access_key=x\nregion=us-east-1\nendpoint_url={1}\n"
    )
    (tmp_path / "config").write_text("".join(profile.format(name, s3_server) for name in ("lab", "vendor")))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    boto3.client("s3", endpoint_url=s3_server).put_object(
        Bucket=s3_url.split("/")[2], Key="run-input/a.png", Body=b"pixels", ACL="public-read"
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    seen, real = set(), URLLib3Session.send

    def send(session, request):
        key = request.headers.get("Authorization", b"").partition(b"Credential=")[2].partition(b"/")[0]
        seen.add((key, request.headers.get("x-amz-request-payer")))
        return real(session, request)

    monkeypatch.setattr(URLLib3Session, "send", send)
    return seen


@pytest.mark.parametrize(
    ("identity", "sent"),
    [("vendor+requester-pays", (b"vendor", b"requester")), ("vendor+anonymous", (b"", None))],
)
def test_a_corpus_has_an_identity_of_its_own(s3_url, requests, identity, sent):
    (table,) = find_corpus(named(identity, f"{s3_url}-input/*.png"), CorpusSettings()).tables()
    (row,) = table.to_pylist()
    assert (row["id"], fetch({"location": row["images"][0]["location"]})) == ("a.png", b"pixels")
    assert requests == {sent}


def test_a_store_has_an_identity_of_its_own(s3_url, requests):
    with WriteSession(url := named("lab+requester-pays", s3_url), MANIFEST) as session:
        write_shard(session.target, ["a"])
    assert open_store(url).ids() == ["a"] and requests == {(b"lab", b"requester")}


@pytest.mark.parametrize(
    ("identity", "cause"),
    [("typo", "typo.*every node"), ("KEY:SECRET", "keys belong"), ("anonymous+requester-pays", "cannot pay")],
)
def test_a_wrong_identity(s3_url, requests, identity, cause):
    with pytest.raises(UsageError, match=cause) as error:
        check_writable(named(identity, s3_url))
    assert "SECRET" not in str(error.value) and not requests


@pytest.fixture
def dialect(monkeypatch):
    """Has `change(arguments)` see one operation first. It may alter the call, or answer in its place."""
    real = S3Client._call_once

    def install(changed, change):
        def call(client, operation, arguments):
            return (operation == changed and change(arguments)) or real(client, operation, arguments)

        monkeypatch.setattr(S3Client, "_call_once", call)

    return install


@pytest.mark.parametrize("operation", ["put_object", "complete_multipart_upload"])
def test_a_server_that_ignores_conditions_is_refused(s3_url, dialect, operation):
    dialect(operation, lambda arguments: arguments.pop("IfNoneMatch") and None)
    with pytest.raises(UsageError, match="ignores If-None-Match"):
        check_writable(s3_url)
    assert not list(open_location(s3_url).list())


def test_a_conflict_takes_a_new_upload(s3_url, dialect):
    uploads = []

    def conflict(arguments):
        uploads.append(arguments["UploadId"])
        if arguments["UploadId"] == uploads[0]:
            raise refusal("ConditionalRequestConflict", 409)

    with WriteSession(s3_url, MANIFEST) as session:
        dialect("complete_multipart_upload", conflict)
        with pytest.raises(UnavailableError):
            write_shard(session.target, ["a"])
        assert write_shard(session.target, ["a"]) and len(uploads) == 2


def test_uploads_that_are_not_listed_are_still_ended(s3_url, dialect):
    dialect("list_multipart_uploads", lambda arguments: {"Uploads": []})
    location = open_location(s3_url)
    location.upload("part-dropped.parquet").discard()
    assert not list(location.list())
    late = location.upload("part-late.parquet")
    location.clean(("part-",))
    with pytest.raises(StoreError, match="NoSuchUpload"):
        late._call("abort_multipart_upload")
    assert not list(location.list())


def test_parts_are_equal_up_to_70_gib_and_then_grow():
    sizes = list(map(s3_upload._part_bytes, range(10_000)))
    assert sizes.count(sizes[0]) * sizes[0] >= 70 << 30 and sum(sizes) > 1 << 38 and max(sizes) <= 5 << 30
