"""A SeaweedFS S3 server on loopback, for fault runs and benchmarks."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "features"
_PARTS = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def seaweed(folder):
    """Yields the server's process. Meanwhile the AWS variables name it, and it has the bucket BUCKET."""
    program = shutil.which("weed")
    if program is None:
        raise RuntimeError("SeaweedFS's `weed` is not on PATH; conda-forge has it as seaweedfs")
    folder = Path(folder)
    folder.mkdir(parents=True)
    keys = {"accessKey": "testing", "secretKey": "testing"}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(program, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
        mock.patch.dict(os.environ, variables),
    ):
        try:
            _create_bucket(folder)
            yield server
        finally:
            server.kill()


def client():
    return boto3.Session().client("s3", config=Config(read_timeout=60, retries={"total_max_attempts": 1}))


def shard_keys(s3, prefix):
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/part-")
    return [entry["Key"] for page in pages for entry in page.get("Contents", [])]


def _create_bucket(folder):
    """Also waits until the server takes writes without delay.

    For 15 seconds after its election, a master that has a volume holds back all writes, so that volume
    servers can rejoin. The first write makes that volume and gets through. The second one waits.
    """
    s3 = client()
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        try:
            if not s3.list_buckets()["Buckets"]:
                s3.create_bucket(Bucket=BUCKET)
            for _ in range(2):
                s3.put_object(Bucket=BUCKET, Key="probe", Body=bytes(1 << 20))
            return s3.delete_object(Bucket=BUCKET, Key="probe")
        except (BotoCoreError, ClientError):
            time.sleep(0.5)
    raise RuntimeError(f"SeaweedFS did not start; see {folder}/log")
