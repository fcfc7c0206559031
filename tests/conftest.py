import os

import pytest
from hypothesis import HealthCheck, settings

# Tests talk to this machine only, and report nothing.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # Or the engines of a test that runs beside them would starve Ray's.
    VLLM_NO_USAGE_STATS="1",
)

pytest_plugins = ["tests.s3_server"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the engines that CI leaves out")
    parser.addoption("--gpu", action="store_true", help="run the parity tests on a GPU, and no others")


def pytest_configure(config):
    if config.getoption("--gpu"):
        os.environ["VLMTAP_TEST_ON_GPU"] = "1"
    elif os.path.exists("/dev/nvidiactl"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--gpu"):
            return item.get_closest_marker("gpu") or item.get_closest_marker("gpu_only")
        if item.get_closest_marker("full") and not config.getoption("--full"):
            return False
        return not item.get_closest_marker("gpu_only")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # Slow files go first, so that no worker is left with one at the end.
    slow = {item.path for item in items if any(map(item.get_closest_marker, ("engine", "cluster")))}
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path not in slow)
    if config.getoption("--gpu"):
        import torch

        for item in items if not torch.cuda.is_available() else ():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
