"""Corpora on the Hugging Face hub and in object stores."""

import hashlib
import json
import posixpath
import re
import socket
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import HfFileSystem, constants

from tests.corpus.corpora import parquet, png, read, rows_of, shades, tar_of, write
from tests.corpus.test_folders import upload
from vlmtap.errors import UsageError
from vlmtap.io import locations

REPOSITORY = "hf://datasets/me/cats"


@pytest.fixture
def files(tmp_path):
    return {
        "photos/a.png": png(1),
        "photos/é x/b.png": png(2),
        "lists/m.csv": b"id,image\n1,../photos/a.png\n2,no.png\n",
        "shards/0.tar": tar_of({"c.png": png(3)}),
        "data/train-0.parquet": parquet(tmp_path / "0.parquet", [{"id": "d", "image": png(4)}]).read_bytes(),
        "cut.zip": b"PK",
    }


def only_this_server(getaddrinfo, server, host, port, *rest, **options):
    assert (host, port) == server.server_address, f"the test would have connected to {host}"
    return getaddrinfo(host, port, *rest, **options)


@pytest.fixture
def hub(files, monkeypatch):
    """A server on loopback with the hub's API for one data set, at the revisions main and v1."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if re.fullmatch(r"/api/datasets/me/cats(/revision/(main|v1))?", path):
                self.reply(200, json.dumps({"id": "me/cats", "sha": "0" * 40}).encode())
            elif found := re.fullmatch(r"/api/datasets/me/cats/tree/(?:main|v1)/?(.*)", path):
                items = [item for item in tree() if posixpath.dirname(item["path"]) == found[1]]
                self.reply(200 if items else 404, json.dumps(items or {}).encode(), "EntryNotFound")
            elif found := re.fullmatch(r"/datasets/me/cats/resolve/(?:main|v1)/(.*)", path):
                start, end = re.findall(r"\d+", self.headers["Range"])
                sent.append(len(body := files[found[1]][int(start) : int(end) + 1]))
                self.reply(206, body)
            else:
                self.reply(404, b"{}", "RepoNotFound")

        def reply(self, status, body, code=""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def tree():
        for folder in {posixpath.dirname(name) for name in files} - {""}:
            yield {"type": "directory", "path": folder, "oid": "0"}
        for name, data in files.items():
            yield {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # The library derives both from HF_ENDPOINT when it is imported.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_this_server, socket.getaddrinfo, server))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        HfFileSystem.clear_instance_cache()
        yield sent
        HfFileSystem.clear_instance_cache()
        server.shutdown()


def assert_reads(root):
    requests, failures = read(f"{root}/photos")
    assert (failures, shades(requests)) == ({}, {"a.png": [1], "é x/b.png": [2]})
    assert shades(read(f"{root}/**/*.tar")[0]) == {"c": [3]}
    assert shades(read(f"{root}/data/train-*.parquet")[0]) == {"d": [4]}
    requests, failures = read(f"{root}/lists/m.csv")
    assert shades(requests) == {"1": [1]}
    assert "no such object" in failures["2"].cause
    with pytest.raises(UsageError, match="not a zip"):
        rows_of(f"{root}/cut.zip")


def assert_listing_agrees_with_stat(root):
    blob = rows_of(f"{root}/photos")["images"][0][0].as_py()
    assert blob["version"]
    assert locations.stat(f"{root}/photos/a.png") == (blob["file_size"], blob["version"])


@pytest.mark.parametrize("revision", ["", "@v1"])
def test_a_data_set_on_the_hub(hub, revision):
    assert_reads(REPOSITORY + revision)
    assert_listing_agrees_with_stat(REPOSITORY + revision)


def test_a_range_on_the_hub_downloads_no_more_than_itself(hub, files):
    assert locations.read_range(f"{REPOSITORY}/shards/0.tar", 512, 8) == files["shards/0.tar"][512:520]
    assert hub == [8]


def test_a_data_set_that_the_hub_lacks_is_named(hub):
    with pytest.raises(UsageError, match=r"hf://datasets/me/dogs does not exist.*HF_TOKEN"):
        rows_of("hf://datasets/me/dogs")


def test_s3(s3_url, files):
    upload(s3_url, files)
    assert_reads(s3_url)
    assert_listing_agrees_with_stat(s3_url)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_object_stores_are_read_through_fsspec(files, monkeypatch, scheme):
    class Bucket(MemoryFileSystem):
        cachable, store, pseudo_dirs = False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix(f"{scheme}://"))

    Bucket().pipe({f"bucket/{name}": data for name, data in files.items()})
    monkeypatch.setattr(fsspec, "filesystem", lambda name: {scheme: Bucket}[name]())
    assert_reads(f"{scheme}://bucket")


@pytest.mark.parametrize(("scheme", "module", "extra"), [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")])
def test_a_missing_back_end_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install 'vlmtap\[{extra}\]'"):
        rows_of(f"{scheme}://bucket/photos")


def test_a_manifest_cannot_use_fsspecs_other_schemes(tmp_path):
    path = write(tmp_path, {"a.png": png(1), "m.csv": "id,image\n1,a.png\n2,memory://a.png\n"})
    assert "s3, hf, gs or az" in read(path)[1]["2"].cause
