"""Our requests to dockerd, answered by a stand-in for its API."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import docker
import pytest

from condor_docker_net.docker import engine
from condor_docker_net.errors import Error


@pytest.fixture
def refuse_kill(monkeypatch):
    api = MagicMock()
    api.__enter__.return_value = api
    monkeypatch.setattr(docker, "APIClient", lambda **options: api)
    monkeypatch.setattr(engine, "_facts", lambda: ("1.44", "cgroupfs"))

    def refuse(status, explanation):
        response = SimpleNamespace(status_code=status, url="/kill", reason="")
        api.kill.side_effect = docker.errors.APIError("", response, explanation)
        return api

    return refuse


@pytest.mark.parametrize(("status", "explanation"), [(404, "No such container: abc"), (409, "abc is not running")])
def test_a_container_that_has_ended_needs_no_killing(refuse_kill, status, explanation):
    api = refuse_kill(status, explanation)
    engine.kill("abc")
    api.kill.assert_called_once_with("abc")


@pytest.mark.parametrize(("status", "explanation"), [(500, "did not receive an exit event"), (403, "denied by plugin")])
def test_a_kill_that_fails_is_reported(refuse_kill, status, explanation):
    refuse_kill(status, explanation)
    with pytest.raises(Error, match=f"cannot stop the container abc: .*{explanation}"):
        engine.kill("abc")
