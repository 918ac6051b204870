"""These tests install the plugin themselves or need two hosts, so each file starts a pool of its own."""

import pytest

pytest.register_assert_rewrite("grid", "sites")


@pytest.fixture
def hosts(running_hosts):
    """The execute point and the access point. No test may leave a job behind, or a traceback in their logs."""
    ep, ap = running_hosts
    with ep.watching_repeats():
        yield ep, ap
    print(
        ap.attempt("condor_q -allusers -long | grep -E '^(JobStatus|Shadow|Docker|Net|.*RemoteHost|HoldReason)'").stdout
    )
    ap.attempt("condor_rm -all")
    ep.wait("an empty node", lambda: not ep.sh("ls /run/condor_docker_net/journal"))
    print(logs := ep.sh("cat /var/log/condor_docker_net/*.log") + ap.sh("cat /var/log/condor/DockerNetIngestLog || :"))
    assert "Traceback" not in logs


@pytest.fixture
def losses(hosts):
    with hosts[0].with_losses():
        yield


@pytest.fixture
def grid(running_grid):
    """No test may leave a job or a container behind, a queue in an error state, or a traceback in the daemon's log."""
    with running_grid.watching_repeats():
        yield running_grid
    print(running_grid.sh("qstat -f -explain aE -u '*'; tail -n 20 /var/spool/gridengine/execd/*/messages"))
    running_grid.attempt("qdel -u '*'")
    running_grid.wait("an empty cluster", lambda: not running_grid.attempt(running_grid.LEFT).stdout)
    print(log := running_grid.news())
    assert "Traceback" not in log
    assert not running_grid.attempt("qselect -qs E").stdout
