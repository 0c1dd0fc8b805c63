"""The pre-emption watcher, against a mock. No test may leave `metadata_url` at its default."""

import pytest

from raymega.config.check import check
from raymega.errors import ConfigError
from raymega.launch.worker import preemption
from tests.metadata import metadata_server
from tests.tiny import tiny_config


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(preemption, "POLL_SECONDS", 0)
    with metadata_server() as server:
        monkeypatch.setenv("http_proxy", server.url)  # a proxied request has a whole URL for its path, and fails
        yield server


@pytest.mark.parametrize(
    ("cloud", "calm", "notice", "words"),
    [
        ("aws", (404, ""), '{"action": "stop", "time": "2030-01-01T08:22:00Z"}', "stop this instance at 2030"),
        ("gcp", (200, "FALSE"), "TRUE", "pre-empting"),
    ],
)
def test_only_a_notice_ends_the_watch(mock, cloud, calm, notice, words):
    mock.answers, warnings = [*[calm] * 20, *[(500, ""), (200, "<html>"), (200, "[]")] * 6, calm, (200, notice)], []
    assert words in preemption.wait_for_notice(cloud, mock.url, warnings.append)
    assert not mock.answers
    assert len(warnings) == 1


@pytest.mark.parametrize(("cloud", "url"), [("none", "http://127.0.0.1:1"), ("aws", "127.0.0.1:1")])
def test_a_useless_address_is_refused(tmp_path, cloud, url):
    with pytest.raises(ConfigError, match=r"cluster\.metadata_url"):
        check(tiny_config(tmp_path, cluster__preemption_notices=cloud, cluster__metadata_url=url))
