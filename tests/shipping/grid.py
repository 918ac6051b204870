"""A Grid Engine cluster's vocabulary, for tests."""

import contextlib
import json
import re

import headers
from harness import GUEST, _strict
from sites import Host, own_pool

KNOBS = "/etc/condor_docker_net/config.d"
DOCKER = "docker run --rm sandbox/busybox"
# Shell text for a container that burns about so many seconds of CPU, however busy the machine is.
BURN = "(ulimit -t {}; while :; do :; done) || :"


class Grid(Host):
    LEFT = "qstat -u '*'; docker ps -aq; ls /run/condor_docker_net/journal"
    _logged = 0

    def qsub(self, script, options="", user="alice"):
        folder = f"/home/{user}/job{next(self._numbers)}"
        number = self.sh(
            f"mkdir {folder}; cd {folder}; cat >job.sh; qsub -terse -cwd -j y -o out {options} job.sh",
            stdin=f"set -e\n{_strict(script)}\n".encode(),
            user=user,
        )
        return Job(self, int(number.partition(".")[0]), folder)

    def qacct(self, number):
        """Grid Engine's own records of a job, with each figure as a number."""
        blocks = re.split(r"^=+\n", self.attempt(f"qacct -j {number}", far=self.has_two_hosts).stdout, flags=re.M)[1:]
        return [{key: _figure(value) for key, value in re.findall(r"^(\w+) +(.*)", each, re.M)} for each in blocks]

    def daemon_pid(self):
        return self.attempt("pgrep --ns $$ --nslist uts -of 'bin/condor_docker_net [d]aemon'").stdout.strip()

    def news(self):
        """What the daemon has logged since the last call."""
        log = "journalctl -u condor_docker_net -o cat" if self.is_vm else "cat /var/log/condor_docker_net/*.log"
        text, start = self.attempt(log).stdout, self._logged
        self._logged = len(text)
        return text[start:]

    def is_open(self):
        return "all.q@pool" not in self.attempt("qselect -qs auE").stdout

    @contextlib.contextmanager
    def knobs(self, text):
        with self.changed(
            f"cat >{KNOBS}/60-test", f"rm {KNOBS}/60-test; python3 {GUEST}/ask.py reload", stdin=text.encode()
        ):
            self.sh(f"python3 {GUEST}/ask.py reload")
            yield


def _figure(text):
    match = re.match(r"([\d.]+)(?:s|([KMG]?)B)?(?: |$)", text)
    return float(match[1]) * 1024 ** " KMG".index(match[2] or " ") if match else text.strip()


class Job:
    def __init__(self, grid, number, folder):
        self.grid, self.number, self.folder = grid, number, folder

    def state(self):
        rows = (line.split() for line in self.grid.sh("qstat -u '*'").splitlines())
        return next((row[4] for row in rows if row[0] == str(self.number)), None)

    def output(self):
        return self.grid.attempt(f"cat {self.folder}/out").stdout

    def paused(self):
        """Wait until a job that said PAUSE does."""

        def probe():
            assert self.state() not in (None, "Eqw"), self.output()
            return not self.grid.attempt(f"test -e {self.folder}/paused").returncode

        self.grid.wait(f"job {self.number} to pause", probe)
        return self

    def resume(self):
        self.grid.sh(f"rm {self.paused().folder}/paused")

    def billed(self, count=1):
        """Grid Engine's records, once there are so many."""
        self.grid.wait(f"job {self.number} in qacct", lambda: len(self.grid.qacct(self.number)) >= count)
        return self.grid.qacct(self.number)

    def succeeded(self):
        (bill,) = self.billed()
        assert (bill["failed"], bill["exit_status"]) == (0, 0), self.output()
        return bill

    def runs(self, count=1):
        """Our records, as a user reads them on the host of qmaster."""

        def probe():
            done = self.grid.attempt(f"condor_qacct -j {self.number} --json", user="bob", far=self.grid.has_two_hosts)
            return len(found := headers.loads(done.stdout or "[]")) >= count and found

        found = self.grid.wait(f"{count} records of job {self.number}", probe)
        assert len(found) == count
        return found

    def live(self):
        return next(
            each
            for each in json.loads(self.grid.sh("condor_docker_net status --json"))
            if each["ClusterId"] == self.number
        )


@contextlib.contextmanager
def cluster(request, *options):
    """Its execution host, which has Docker. With --pool=vm that is the virtual machine."""
    is_vm = request.config.getoption("--pool") == "vm"
    with own_pool("--gridengine", *options, *["--vm"] * is_vm) as (near, _):
        grid = Grid(near.kind)
        grid.has_two_hosts = "--two-hosts" in options
        try:
            yield grid
        finally:
            grid.disconnect()
