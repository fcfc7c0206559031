import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import boto3
import pytest
from botocore.exceptions import ClientError, NoCredentialsError, ReadTimeoutError
from urllib3.connection import HTTPConnection

from tests.store.records import MANIFEST, assert_same, make_record, write_shard
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.errors import StoreError, UsageError
from vlmtap.io import locations
from vlmtap.io.s3 import client as s3_client
from vlmtap.io.s3.client import S3Client
from vlmtap.store import WriteSession, check_writable, open_location, open_store, read_shard_ids
from vlmtap.store.backends import s3, s3_upload
from vlmtap.store.format import lease
from vlmtap.store.format.index import find_contents
from vlmtap.store.write import writer as writer_module


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(s3_client, "time", Clock())
    return s3_client.time


@pytest.fixture
def intercept(monkeypatch):
    """Pass each call to S3 through `handler(operation, send)`."""
    real = S3Client._call_once

    def install(handler):
        monkeypatch.setattr(
            S3Client, "_call_once", lambda s, op, args: handler(op, lambda: real(s, op, args))
        )

    return install


def refusal(code, status):
    answer = {"Error": {"Code": code, "Message": "refused"}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(answer, "PutObject")


def test_a_large_shard_goes_in_parts_and_is_read_in_ranges(s3_url, intercept, monkeypatch):
    monkeypatch.setattr(writer_module, "ROW_GROUP_BYTES", 1 << 20)
    rows, calls = 100_000, []

    def count(operation, send):
        answer = send()
        calls.append((operation, len(answer.get("Body", b""))))
        return answer

    intercept(count)
    with WriteSession(s3_url, MANIFEST) as session:
        calls.clear()
        size = write_shard(session.target, list("abcdef"), rows=rows)
        assert [operation for operation, _ in calls].count("upload_part") > 1
        session.finish()
        (name,) = session.shards()

    calls.clear()
    assert read_shard_ids(s3_url, name).to_pylist() == list("abcdef")
    assert sum(fetched for _, fetched in calls) < 100_000
    assert_same(open_store(s3_url)["e"], make_record("e", rows))
    assert sum(fetched for _, fetched in calls) < size / 4


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    monkeypatch.setattr(s3_upload, "PART_BYTES", 2)
    monkeypatch.setattr(s3_upload, "PARTS_IN_FLIGHT", 3)


def test_parts_go_up_together_and_a_slow_server_holds_the_writer_back(s3_url, intercept, small_parts):
    location, together, answer = open_location(s3_url), threading.Barrier(4, timeout=10), threading.Event()
    upload = location.upload("file")

    def slow(operation, send):
        if not answer.is_set():
            together.wait()
            answer.wait(10)
        return send()

    intercept(slow)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(upload.write, b"0123456789a")
        together.wait()
        held_back = wait([writing], 0.05).not_done
        answer.set()
    assert held_back and upload.publish(replace=False, guard=lambda: None)
    assert location.read("file") == b"0123456789a"


def test_a_file_is_not_published_without_a_part_that_failed(s3_url, intercept, small_parts):
    upload, faults = open_location(s3_url).upload("file"), [refusal("InsufficientStorage", 507)]

    def fail_once(operation, send):
        if faults:
            raise faults.pop()
        return send()

    intercept(fail_once)
    upload.write(b"01234")
    for _ in range(2):
        with pytest.raises(StoreError, match="free some space"):
            upload.publish(replace=False, guard=lambda: None)


def test_a_shards_ids_cost_one_request(s3_url, intercept, monkeypatch):
    monkeypatch.setattr(writer_module, "ROW_GROUP_ROWS", 2)
    noise, calls = random.Random(0), []
    # Long ids make a footer longer than the first guess at it.
    batches = [[noise.randbytes(20_000).hex() for _ in range(6)] for _ in range(3)]
    with WriteSession(s3_url, MANIFEST) as session:
        for ids in batches:
            write_shard(session.target, ids, digest="0" * 24, rows=5000)
    intercept(lambda operation, send: calls.append(operation) or send())
    assert len(find_contents(open_location(s3_url), MANIFEST, None).index) == 18
    assert calls.count("get_object") == len(calls) - 1 == 3 + 1
    store = open_store(s3_url)
    for row_id in batches[0][1:3]:
        assert_same(store[row_id], make_record(row_id, 5000))


def test_an_empty_object_opens(s3_url):
    open_location(s3_url).put("file", b"", replace=True)
    assert open_location(s3_url).open("file").read() == b""


@pytest.mark.parametrize("fault", [refusal("SlowDown", 503), ReadTimeoutError(endpoint_url="http://s3")])
def test_a_pause_of_a_minute_and_a_half_is_outlasted(s3_url, intercept, clock, fault):
    def paused(operation, send):
        if clock.now < 90:
            raise fault
        return send()

    intercept(paused)
    assert open_location(s3_url).put("file", b"data", replace=False)
    clock.now = -1000
    with pytest.raises(StoreError, match=r"SlowDown|timeout"):
        open_location(s3_url).read("file")


def test_a_commit_whose_answer_is_lost_still_counts(s3_url, intercept, clock):
    def lose_the_answer(operation, send):
        if operation != "complete_multipart_upload":
            return send()
        if clock.now:
            raise refusal("NoSuchUpload", 404)
        send()
        raise ReadTimeoutError(endpoint_url="http://s3")

    with WriteSession(s3_url, MANIFEST) as session:
        intercept(lose_the_answer)
        write_shard(session.target, ["a"])
    assert open_store(s3_url).ids() == ["a"]


def expired(operation, send):
    raise refusal("ExpiredToken", 400)


def test_wrong_credentials_are_named_within_seconds(intercept, clock):
    intercept(expired)
    with pytest.raises(UsageError, match=r"ExpiredToken.*credentials"):
        check_writable("s3://never-allowed/run")
    assert clock.now < 3


def test_lost_credentials_are_waited_for_once_and_then_named(intercept, clock):
    intercept(expired)
    for _ in range(3):
        with pytest.raises(StoreError, match=r"ExpiredToken.*credentials"):
            open_location("s3://bucket/run").upload("part-1.parquet")
        assert 30 < clock.now < 36


@pytest.mark.parametrize(
    "fault", [refusal("ExpiredToken", 400), refusal("AccessDenied", 403), NoCredentialsError()]
)
def test_credentials_that_lapse_for_three_seconds_are_outlasted(s3_url, intercept, clock, fault):
    def lapsed(operation, send):
        if clock.now < 3:
            raise fault
        return send()

    intercept(lapsed)
    assert open_location(s3_url).put("file", b"data", replace=False)
    for _ in range(2):
        clock.now = 0
        assert locations.read_range(f"{s3_url}/file", 0, 4) == b"data"


def test_renewed_keys_are_read_from_their_file(s3_url, tmp_path, monkeypatch, clock):
    keys, real = tmp_path / "credentials", S3Client._call_once
    keys.touch()
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")

    def renew_afterwards(*arguments):
        try:
            return real(*arguments)
        finally:
            keys.write_text("[default]\naws_access_key_id = new\naws_secret_access_key = new\n")

    monkeypatch.setattr(S3Client, "_call_once", renew_afterwards)
    assert open_location(s3_url).put("file", b"data", replace=False)


def test_one_forbidden_image_is_not_waited_for(s3_url, monkeypatch, clock):
    real = S3Client._call_once

    def forbid(client, operation, arguments):
        if arguments["Key"].endswith("secret"):
            raise refusal("AccessDenied", 403)
        return real(client, operation, arguments)

    monkeypatch.setattr(S3Client, "_call_once", forbid)
    open_location(s3_url).put("file", b"data", replace=False)
    locations.read_range(f"{s3_url}/file", 0, 4)
    with pytest.raises(StoreError, match="AccessDenied"):
        locations.read_range(f"{s3_url}/secret", 0, 4)
    assert clock.now == 0


def test_a_missing_bucket(s3_server):
    for use in (check_writable, open_store):
        with pytest.raises(UsageError, match=r"NoSuchBucket.*create the bucket"):
            use("s3://no-such-bucket/run")


def test_an_endpoint_that_does_not_answer(monkeypatch, clock):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(UsageError, match=r"^[^\n]*Could not connect[^\n]*AWS_ENDPOINT_URL$"):
            check_writable("s3://bucket/run")
    assert clock.now < 5


@pytest.fixture
def answer_after(monkeypatch, clock):
    """Makes each answer take `seconds` on the clock, or time out as its socket would."""
    real = HTTPConnection.getresponse

    def install(seconds):
        def getresponse(connection):
            clock.sleep(min(seconds, connection.timeout))
            if seconds > connection.timeout:
                raise TimeoutError
            return real(connection)

        monkeypatch.setattr(HTTPConnection, "getresponse", getresponse)

    return install


def test_a_server_that_takes_20_seconds_over_every_answer_is_usable(s3_url, answer_after, caplog):
    open_location(f"{s3_url}-input").put("a.png", b"pixels", replace=False)
    answer_after(20)
    (table,) = find_corpus(f"{s3_url}-input/*.png", CorpusSettings()).tables()
    assert table["id"].to_pylist() == ["a.png"]
    check_writable(s3_url)
    with WriteSession(s3_url, MANIFEST) as session:
        write_shard(session.target, ["a"])
    assert open_store(s3_url).ids() == ["a"] and "not released" not in caplog.text


def test_a_lost_answer_does_not_let_the_lease_lapse(s3_url, monkeypatch, clock):
    real, waits, again = HTTPConnection.getresponse, [], threading.Event()

    def getresponse(connection):
        if threading.current_thread().name == "vlmtap-lease":
            waits.append(connection.timeout)
            if len(waits) == 1:
                clock.sleep(connection.timeout)
                raise TimeoutError
            again.set()
        return real(connection)

    monkeypatch.setattr(HTTPConnection, "getresponse", getresponse)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    with WriteSession(s3_url, MANIFEST):
        assert again.wait(60)
    assert waits[0] < lease.LAPSE_SECONDS / 2 and waits[1] == s3_client.ANSWER_SECONDS


def test_a_slow_tls_handshake_is_outlasted(s3_url, intercept, clock):
    def handshake(operation, send):
        if clock.now < 20:
            clock.sleep(3)
            raise ReadTimeoutError(endpoint_url="https://s3")
        return send()

    intercept(handshake)
    check_writable(s3_url)
    assert clock.now >= 20


def test_a_server_that_stays_silent_is_named_after_30_seconds(s3_url, answer_after, clock):
    answer_after(1000)
    with pytest.raises(UsageError, match=r"Read timeout.*AWS_ENDPOINT_URL"):
        check_writable(s3_url)
    assert clock.now == 30


def test_a_part_goes_through_a_slow_link(s3_url, monkeypatch, clock):
    real = HTTPConnection.send

    def send(connection, data):
        # A socket's timeout limits a whole `sendall`, however steadily the bytes leave.
        clock.sleep(seconds := len(data) / 1e6)
        if seconds > connection.timeout:
            raise TimeoutError
        real(connection, data)

    monkeypatch.setattr(HTTPConnection, "send", send)
    location, data = open_location(s3_url), bytes(s3_upload.PART_BYTES)
    upload = location.upload("file")
    upload.write(data)
    assert upload.publish(replace=False, guard=lambda: None) and location.read("file") == data


def test_only_this_stores_abandoned_uploads_are_aborted(s3_server, s3_url):
    others = ["run-2/part-1.parquet", "run/part-2/part-1.parquet"]
    client, bucket = boto3.client("s3", endpoint_url=s3_server), s3_url.split("/")[2]
    for key in ["run/part-1.parquet", "run/_errors/1.parquet", *others]:
        client.create_multipart_upload(Bucket=bucket, Key=key)
    with WriteSession(s3_url, MANIFEST):
        assert (
            sorted(item["Key"] for item in client.list_multipart_uploads(Bucket=bucket)["Uploads"]) == others
        )


def test_listing_follows_pages(s3_url, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    monkeypatch.setattr(s3, "_PAGE_KEYS", 2)
    location, names = open_location(s3_url), ["c0", "d", "d1", "d2", "d3", "e", "ea", "z"]
    for name in names:
        location.put(name, b"", replace=True)
    assert [entry.name for entry in location.list()] == names
    assert [entry.name for entry in location.list_digests("")] == names
