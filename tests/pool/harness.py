"""The pool's vocabulary, for tests. Every wait names what would make it pointless."""

import collections
import contextlib
import functools
import itertools
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import headers
import pytest
from headers import assert_carried as assert_carried
from jobs import Job

from condor_docker_net.core.sampler import _WHY_MISSING

CHECKOUT = Path(__file__).parents[2]
SANDBOX = [sys.executable, CHECKOUT / "sandbox/pool"]
POOL_NAME = "DOCKER_NET_SANDBOX_NAME"
AGENT = (CHECKOUT / "tests/guest/agent.py").read_text()
GUEST = "/opt/tests"
LIBEXEC = "/usr/libexec/condor_docker_net"
LEDGER = "/var/lib/condor_docker_net/ledger.sqlite"
CONFIG_D = "/etc/condor/config.d"
DAEMON = "bin/condor_docker_net [d]aemon"
INGEST = "bin/condor_docker_net [i]ngest"
PORT = 5001
MB = 10**6
MiB = 1 << 20
_LACKS = {"like-el": ["no memory.peak", "cannot keep the job's free ports apart"]}
_OF_A_RUN = r"container |rule inet condor_docker_net_limits open: (elements|[0-9])"
_OF_A_BRIDGE = r'rule inet condor_docker_net isolation: iifname "(.+)" oifname "\1" accept'

both_universes = pytest.mark.parametrize("universe", ["vanilla", "docker"])


def _over_tcp(host, port, script):
    """nc itself copies a kilobyte at a time, which makes far more headers than a real transfer has."""
    return f"busybox nc {host} {port} -e /bin/sh -c {shlex.quote(script)}\n"


def get(count, host="192.0.2.2", port=PORT, counter="busybox cat | busybox wc -c"):
    """Shell text that downloads `count` bytes, and fails if it gets fewer."""
    return _over_tcp(host, port, f'echo get {count}; test "$({counter})" = {count}')


def put(count, host="192.0.2.2", port=PORT):
    """From the core that the uplink's answers come in on. Sent from two, packets overtake and some go twice."""
    send = f"busybox dd if=/dev/zero bs={MB} count={count // MB} status=none"
    return _over_tcp(host, port, f"busybox taskset -p 1 $$ >/dev/null 2>&1; echo put {count}; {send}; read x || :")


WHO = "echo who | busybox nc 192.0.2.2 5001\n"


def write_direct(mebibytes, path="direct.bin"):
    return f"busybox dd if=/dev/zero of={path} bs=1M count={mebibytes} oflag=direct 2>/dev/null; rm {path}\n"


def spike(mebibytes):
    return f"busybox dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 2>/dev/null\n"


def python(text):
    return f"python3 - <<'PYTHON'\n{text}\nPYTHON\n"


def fails(command):
    """Shell text that ends the script if `command` succeeds, or cannot be run at all."""
    return f"if {command.strip()}; then exit 1; else test $? -lt 126; fi\n"


def _strict(script):
    assert not re.search(r"^\s*! ", script, re.M), f"set -e overlooks a negated command; use fails():\n{script}"
    return script


def sandbox(*arguments, **options):
    return subprocess.run([*SANDBOX, *arguments], **options)


class Pool:
    def __init__(self, kind):
        self.kind = kind
        self.mode = "nat"  # of a vanilla job that asks for nothing
        self.is_vm = not kind.isdecimal()
        self.options = ["--vm"] if kind == "vm" else ["--platform" if self.is_vm else "--condor", kind]
        self.patience = 600 if self.is_vm else 120
        self._agents = {}
        self._numbers = itertools.count(int(time.time()) % 10**6 * 1000)

    def up(self):
        sandbox("up", *self.options, check=True)

    def attempt(self, script, user="root", far=False, stdin=b""):
        if (user, far) not in self._agents:
            where = ["--user", user, *(["--far"] if far else [])]
            command = [*SANDBOX, "exec", *where, "--", "python3", "-c", AGENT]
            self._agents[user, far] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        agent = self._agents[user, far]
        agent.stdin.write(json.dumps([_strict(script), stdin.decode("latin-1")]).encode() + b"\n")
        agent.stdin.flush()
        return subprocess.CompletedProcess(script, *json.loads(agent.stdout.readline()))

    def disconnect(self):
        while self._agents:
            agent = self._agents.popitem()[1]
            agent.kill()
            agent.stdin.close()
            agent.stdout.close()
            agent.wait()

    def sh(self, script, **options):
        done = self.attempt(script, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def write(self, path, text, mode="644", user="root"):
        self.sh(f"cat >{path}; chmod {mode} {path}", stdin=text.encode(), user=user)

    def wait(self, what, probe, seconds=None):
        """The first true result of `probe`."""
        deadline = (start := time.monotonic()) + (seconds or self.patience)
        while True:
            began = time.monotonic()
            if result := probe():
                return result
            assert began < deadline, f"gave up waiting for {what}"
            # Probes slow down on a busy machine, and must then leave its cores to the pools.
            pause = 2 if self.is_vm else min(0.1 + 4 * (time.monotonic() - began), 1.5)
            time.sleep(max(pause, (began - start) / 100))

    @contextlib.contextmanager
    def background(self, command, **where):
        pid = self.sh(f"setsid {command} </dev/null >/dev/null 2>&1 & echo $!", **where).strip()
        try:
            yield pid
        finally:
            self.attempt(f"kill {pid}")

    @contextlib.contextmanager
    def server(self, address, port):
        """On the core that `put` sends from, for the same reason."""
        with self.background(f"taskset 1 python3 {GUEST}/server.py {address} {port}"):
            self.wait("the server", lambda: self.sh(f"ss -Hltn 'sport = {port}'"))
            yield

    def start_far_server(self):
        # On a busy machine answers come late, and TCP's probe for a lost tail repeats up to 64 kB in one transfer of
        # fifty. A container has the kernel's default for that probe, but uses it only if its peer offers SACK.
        self.sh("sysctl -q net.ipv4.tcp_early_retrans=0")
        self.sh("sysctl -q net.ipv4.tcp_early_retrans=0 net.ipv4.tcp_sack=0", far=True)
        if not self.sh(f"ss -Hltn 'sport = {PORT}'", far=True):
            self.sh(f"setsid python3 {GUEST}/server.py :: {PORT} </dev/null >/dev/null 2>&1 &", far=True)
            self.wait("the server", lambda: self.sh(f"ss -Hltn 'sport = {PORT}'", far=True))

    @contextlib.contextmanager
    def watching_repeats(self):
        headers.WITNESSES.append(headers.Repeats(self))
        try:
            yield
        finally:
            headers.WITNESSES.pop()

    def resume_peers(self, *jobs):
        """For paused jobs that have sent data to each other, of which neither host's TCP knows."""
        for job in jobs:
            headers.WITNESSES[-1].include(job)
        for job in jobs:
            job.resume()

    @contextlib.contextmanager
    def with_losses(self):
        """For transfers under a rate limit, which drops packets: only with SACK does TCP repeat just those."""
        headers.WITNESSES[-1].has_losses = True
        with self.changed(*(f"sysctl -q net.ipv4.tcp_sack={value}" for value in (1, 0)), far=True):
            yield

    @contextlib.contextmanager
    def changed(self, do, undo, **where):
        try:
            self.sh(do, **where)
            yield
        finally:
            self.sh(undo, **where)

    def submit(self, script, universe="vanilla", user="alice", count=1, **commands):
        """`my_Name` stands for `+Name`. With a count, returns that many jobs."""
        if self.is_vm:  # where starting a program five times a second takes a whole core
            script = script.replace("sleep 0.2", "sleep 2")
        folder = f"/home/{user}/job{next(self._numbers)}"
        description = {
            "universe": universe,
            "executable": "job.sh",
            "should_transfer_files": "yes",
            "output": "out.$(Process)",
            "error": "err.$(Process)",
            "log": "log",
            "request_memory": "512",
            "request_disk": "1024",
            **({"docker_image": "sandbox/busybox"} if universe == "docker" else {}),
            **commands,
        }
        lines = [f"{name.replace('my_', '+', 1)} = {value}" for name, value in description.items() if value is not None]
        submit_file = shlex.quote("\n".join([*lines, f"queue {count}"]))
        first = self.sh(
            f"mkdir {folder}; cd {folder}; cat >job.sh; chmod +x job.sh; printf '%s\\n' {submit_file} >job.sub\n"
            "condor_submit -terse job.sub",
            stdin=f"#!/bin/sh\nset -e\n{_strict(script)}\n".encode(),
            user=user,
        )
        jobs = [Job(self, int(first.split(".")[0]), proc, folder, user) for proc in range(count)]
        return jobs if count > 1 else jobs[0]

    def run(self, script, universe="vanilla", **options):
        """The final ad of a job that must succeed."""
        return self.submit(script, universe, **options).succeeded()

    def ads(self, command):
        return headers.loads(self.sh(f"{command} -json") or "[]")

    def ledger(self, where="1", path=LEDGER, table="runs"):
        query = (
            "import json, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.row_factory = sqlite3.Row;"
            "print(json.dumps([dict(row) for row in db.execute(sys.argv[2])]))"
        )
        select = f"SELECT * FROM {table} WHERE {where}"
        return headers.loads(self.sh(shlex.join(["python3", "-c", query, path, select])))

    @functools.cached_property
    def has_memory_peak(self):
        files = "/sys/fs/cgroup/*/memory.peak /sys/fs/cgroup/memory/memory.max_usage_in_bytes"
        return bool(self.attempt(f"ls {files}").stdout)

    @property
    def no_gaps(self):
        """The final DockerNetGaps of a job of which all was measured that this kernel can."""
        return "" if self.has_memory_peak else _WHY_MISSING["memory_peak"]

    def assert_peak(self, ad, low, high):
        if self.has_memory_peak:
            assert low <= ad["MemoryPeakBytes"] <= high
        else:
            assert ad.get("MemoryPeakBytes") is None and self.no_gaps in ad["DockerNetGaps"]

    def denials(self):
        """Of SELinux and AppArmor, on the platforms that have them."""
        # Debian's policy lags behind its own semodule, and behind systemd's helpers, which start on demand.
        others = "grep -vE ' scontext=[^ ]*:(systemd_|semanage_t)'"
        search = f"grep -E 'avc: +denied|apparmor=.DENIED' /var/log/audit/audit.log | {others} || :"
        return self.sh(search).splitlines() if self.kind.startswith("like-") else []

    def status(self):
        return json.loads(self.sh("condor_docker_net status --json"))

    def machine(self):
        """Empty until the collector is up, and has the ad."""
        text = self.attempt("condor_status -constraint 'DynamicSlot =!= true' -json").stdout
        return (headers.loads(text.strip() or "[]") or [{}])[0]

    def is_known(self, warning):
        """Whether a warning names what this pool's kernel lacks."""
        return any(lack in warning for lack in _LACKS.get(self.kind, ["cgroup v1"]))

    def wait_healthy(self):
        def healthy():
            done = self.attempt("condor_docker_net status")
            said = [line for line in done.stderr.splitlines() if not self.is_known(line)]
            return not done.returncode and "status:" not in "".join(said) and self.machine().get("DockerNetHealthy")

        self.wait("a healthy node", healthy)

    def wait_problem(self, text):
        return self.wait(f"{text!r} in the machine ad", lambda: text in self.machine().get("DockerNetProblems", ""))

    def reconfig(self, setup=False):
        """Returns when the daemon has the new configuration. Starters read it anyway; `setup` tells the rest."""
        if setup:
            now = int(self.sh("date +%s"))
            if "ran condor_reconfig" in self.sh("condor_docker_net setup"):
                self.wait("the startd", lambda: self.machine().get("DaemonLastReconfigTime", 0) >= now)
        self.sh(f"python3 {GUEST}/ask.py reload")

    @contextlib.contextmanager
    def configured(self, text, setup=False, name="60-test"):
        try:
            self.write(f"{CONFIG_D}/{name}", text + "\n")
            self.reconfig(setup)
            yield
        finally:
            self.sh(f"rm {CONFIG_D}/{name}")
            self.reconfig(setup)
            self.wait_healthy()

    @contextlib.contextmanager
    def restarted_with(self, text, name="55-restarted"):
        def restart():
            self.sh("sandbox-service stop condor; sandbox-service start condor")
            self.up()

        try:
            self.write(f"{CONFIG_D}/{name}", text + "\n")
            restart()
            yield
        finally:
            self.empty()
            self.sh(f"rm {CONFIG_D}/{name}")
            restart()

    def daemon_pid(self):
        return self.attempt(f"pgrep -of '{DAEMON}'").stdout.strip()

    def kill_daemon(self):
        """Returns when its successor answers."""
        old = self.daemon_pid()
        self.sh(f"kill -9 {old}")
        self.wait("a new daemon", lambda: self.daemon_pid() not in ("", old))
        self.wait("its answer", lambda: not self.attempt("condor_docker_net status").returncode)

    @contextlib.contextmanager
    def daemon_down(self, wait_healthy=True):
        if self.is_vm:
            units = "condor_docker_net.service condor_docker_net.socket condor_docker_net-driver.socket"
            off, on = f"systemctl stop {units}", f"systemctl start {units}"
        else:
            off, on = (f"condor_{verb} -daemon CONDOR_DOCKER_NET" for verb in ("off", "on"))
        with self.changed(off, on):
            self.wait("the daemon to stop", lambda: not self.daemon_pid())
            yield
        if wait_healthy:
            self.wait_healthy()
        else:
            self.sh(f"python3 {GUEST}/ask.py health")

    def power_cycle(self):
        boot = self.sh("sync; cat /proc/sys/kernel/random/boot_id")
        self.attempt("setsid sh -c 'sleep 1; echo b >/proc/sysrq-trigger' </dev/null >/dev/null 2>&1 &")
        self.disconnect()
        probe = ["exec", "--", "cat", "/proc/sys/kernel/random/boot_id"]
        self.wait("the reboot", lambda: sandbox(*probe, capture_output=True, text=True).stdout not in ("", boot))
        self.up()
        self.start_far_server()

    def empty(self):
        """Remove all jobs, and wait until the daemon has forgotten them."""
        left = "condor_q -allusers -af ClusterId; ls /run/condor_docker_net/journal"
        if self.sh(left):
            self.attempt("condor_rm -all")
            self.wait("an empty pool", lambda: not self.sh(left))

    def forget_dead_slots(self):
        """The collector keeps the ads of a killed startd's dynamic slots for 15 minutes, where later tests see them."""
        dead = f"DaemonStartTime < {self.machine()['DaemonStartTime']}"
        query = f'MyType = "Query"\nTargetType = "Machine"\nRequirements = {dead}\n'
        self.sh("condor_advertise INVALIDATE_STARTD_ADS -", stdin=query.encode())
        self.wait("the dead slots to go", lambda: not self.sh(f"condor_status -constraint '{dead}' -af Name"))

    def inventory(self):
        """Waits for the daemon's next check of the firewall, if that still names a bridge that a test has removed."""

        def settled():
            text = self.sh(f"sh {GUEST}/inventory.sh")
            links = re.findall(r"^link (.+?):?$", text, re.M)
            return set(re.findall(_OF_A_BRIDGE, text)) <= set(links) and sorted(text.splitlines())

        return self.wait("the firewall to forget a bridge", settled)

    def assert_as_before(self, before):
        """What was still being removed after an earlier test's jobs may have gone meanwhile."""

        def changes():
            now, then = collections.Counter(self.inventory()), collections.Counter(before)
            gone = [thing for thing in then - now if not re.match(_OF_A_RUN, thing)]
            return [f"left behind: {thing}" for thing in now - then] + [f"gone: {thing}" for thing in gone]

        with contextlib.suppress(AssertionError):
            self.wait("the clean-up", lambda: not changes(), seconds=self.patience / 2)
        assert not changes()


# Shell text that waits for Job.resume().
PAUSE = ": >paused; while test -e paused; do sleep 0.2; done\n"
