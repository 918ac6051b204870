import contextlib
import subprocess

import pytest
from harness import CHECKOUT, GUEST, Pool, sandbox
from ways import way_in


@pytest.fixture(scope="session")
def running_pool(request):
    """A pool that was up already gets this checkout, and stays up."""
    pool = Pool(request.config.getoption("--pool"))
    was_up = sandbox("exec", "--", "true", capture_output=True).returncode == 0
    try:
        pool.up()
        if was_up:
            sandbox("sync", check=True, capture_output=True)
            pool.kill_daemon()
        files = subprocess.run(["tar", "-cC", CHECKOUT / "tests/guest", "."], capture_output=True, check=True).stdout
        pool.sh(f"mkdir -p {GUEST}; tar -xC {GUEST} --no-same-owner; chmod -R a+rX {GUEST}", stdin=files)
        pool.wait_healthy()
        pool.start_far_server()
        pool.mode = request.config.getoption("--mode")
        in_mode = pool.configured(f"DOCKER_NET_DEFAULT_MODE = {pool.mode}", name="57-mode")
        with contextlib.nullcontext() if pool.mode == "nat" else in_mode:
            if pool.mode == "node":
                pool.run("true")  # the first such job turns IPv6 on for good
            yield pool
    finally:
        pool.disconnect()
        if not was_up:
            sandbox("down", check=True)


@pytest.fixture
def pool(running_pool):
    """No test may leave a job behind, or a traceback in the daemon's log, or a security module's denial."""
    log = "journalctl -u condor_docker_net -o cat" if running_pool.is_vm else "cat /var/log/condor_docker_net/*.log"
    seen, denied = len(running_pool.sh(log)), len(running_pool.denials())
    with running_pool.watching_repeats():
        yield running_pool
    try:
        running_pool.empty()
    finally:
        print(news := running_pool.sh(log)[seen:])
    assert "Traceback" not in news
    assert running_pool.denials()[denied:] == []


@pytest.fixture(params=["privileged", pytest.param("user", marks=pytest.mark.slow)])
def either_way_in(request, pool):
    """The default way in and a user namespace must pass the same tests."""
    with way_in(pool, request.param):
        yield request.param


@pytest.fixture
def losses(pool):
    with pool.with_losses():
        yield
