"""These tests install the plugin themselves or need two hosts, so each file starts a pool of its own."""

import pytest

pytest.register_assert_rewrite("sites")


@pytest.fixture
def hosts(running_hosts):
    """The execute point and the access point. No test may leave a job behind, or a traceback in their logs."""
    ep, ap = running_hosts
    yield ep, ap
    print(
        ap.attempt("condor_q -allusers -long | grep -E '^(JobStatus|Shadow|Docker|Net|.*RemoteHost|HoldReason)'").stdout
    )
    ap.attempt("condor_rm -all")
    ep.wait("an empty node", lambda: not ep.sh("ls /run/condor_docker_net/journal"))
    print(logs := ep.sh("cat /var/log/condor_docker_net/*.log") + ap.sh("cat /var/log/condor/DockerNetIngestLog || :"))
    assert "Traceback" not in logs
