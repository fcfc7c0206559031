import json

import pytest
import ray

from vlmtap.deployments.cluster import connect


@pytest.mark.parametrize(
    ("submitted", "passed"), [({}, {"HF_TOKEN": "made-up"}), ({"HF_TOKEN": "other"}, None)]
)
def test_the_token_goes_to_a_running_cluster_unless_the_submission_has_one(monkeypatch, submitted, passed):
    calls = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **options: calls.append(options))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"env_vars": submitted}}))
    with connect():
        assert calls[0]["runtime_env"] == (passed and {"env_vars": passed})
