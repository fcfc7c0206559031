"""An S3 server on loopback. Import both fixtures into a test module or a conftest.py."""

import logging
import os
import uuid

import boto3
import pytest


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint's URL, which is also in AWS_ENDPOINT_URL until the tests end."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        yield os.environ["AWS_ENDPOINT_URL"]
    server.stop()


@pytest.fixture
def s3_url(s3_server):
    """An empty prefix in a new bucket."""
    bucket = f"test-{uuid.uuid4().hex}"
    boto3.client("s3", endpoint_url=s3_server).create_bucket(Bucket=bucket)
    return f"s3://{bucket}/run"
