import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(sys.executable).with_name("condor_docker_net")


def run(*arguments):
    """With a PATH on which there is no HTCondor."""
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, env=os.environ | {"PATH": "/none"})


@pytest.mark.parametrize(("role", "dropins"), [("ep", ["ep"]), ("AP", ["ap"]), ("both", ["ap", "ep"])])
def test_a_dry_run_needs_no_htcondor(role, dropins):
    done = run("setup", "--dry-run", "--role", role)
    headings = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("==> /etc/condor")]
    assert done.returncode == 0
    assert headings == [f"/etc/condor/config.d/99-condor_docker_net-{name}.conf" for name in dropins]
    assert "CHIRP_DELAYED_UPDATE_PREFIX" in done.stdout and ("USER_JOB_WRAPPER" in done.stdout) == ("ep" in dropins)


@pytest.mark.parametrize("verb", ["setup", "doctor"])
def test_without_htcondor_the_cause_is_named(verb):
    done = run(verb)
    assert done.returncode == 1 and "HTCondor is not installed" in done.stdout + done.stderr


def test_usage_errors_exit_2_and_each_verb_has_help():
    assert [run(*words).returncode for words in ([], ["what"], ["setup", "--role", "cm"])] == [2, 2, 2]
    for verb in ("setup", "doctor", "status", "daemon"):
        assert run(verb, "--help").stdout.startswith(f"usage: condor_docker_net {verb}")


def test_a_reader_that_has_gone_gets_no_complaint():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        command = [PROGRAM, "export", "--format", "adstash"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, env={"PATH": "/none"})
    assert (done.returncode, done.stderr) == (1, "")
