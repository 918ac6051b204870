"""A stock pool, as an admin finds it."""

import contextlib
import io
import json
import os
import tarfile
from unittest import mock

import headers
from harness import CHECKOUT, CONFIG_D, GUEST, POOL_NAME, Pool, sandbox
from jobs import Job

_LEDGERS = "/var/lib/condor_docker_net"
# Slow enough that totals go through the collector, and quick enough that we see the shadow write.
_PACE = "STARTER_UPDATE_INTERVAL = 12\nSHADOW_QUEUE_UPDATE_INTERVAL = 20\nDOCKER_NET_UPDATE_INTERVAL = 3\n"
# All that could be ours, one thing a line. HTCondor's and Docker's own files come and go.
_SURVEY = r"""
find /etc /run /dev /usr/libexec /usr/lib/systemd /usr/bin /var/lib /var/log /var/spool /sys/fs/cgroup \
    \( -path /var/lib/docker -o -path /var/lib/containerd -o -path /var/lib/dpkg -o -path /run/docker/netns \) \
    -prune -o \
    \( -ipath '*docker?net*' -o -path '*DockerNet*' -o -path '*qacct*' -o -regex '/sys/.*/job[0-9]+' \) -print \
    2>/dev/null
ip -o link | awk '{print "link", $2}' | sed 's/@.*//'
ip route show table all | sed 's/^/route /; s/ linkdown//' | grep -v 'dev docker0'
for program in iptables ip6tables; do $program -S | sed "s/^/$program /"; done
nft list tables | grep -v 'table ip6\? '
grep -H . /proc/sys/net/ipv?/conf/all/forwarding
grep docker_net /proc/self/mountinfo || :
docker network ls --format 'network {{.Name}}' 2>/dev/null || :
pgrep --ns $$ --nslist uts -af 'condor_docker_[n]et[ /]' || :
"""


class Host(Pool):
    """The harness's words, spoken on one of the two hosts."""

    def __init__(self, kind, far=False):
        super().__init__(kind)
        self.far = far

    def attempt(self, script, user="root", far=False, stdin=b""):
        return super().attempt(script, user, far or self.far, stdin)

    def copy(self, source, target, name="."):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            tar.add(source, name)
        unpack = f"mkdir -p {target}; tar -xC {target} --no-same-owner; chmod -R a+rX {target}"
        sandbox("exec", *["--far"] * self.far, "--", "sh", "-ec", unpack, input=buffer.getvalue(), check=True)

    def survey(self):
        return set(self.sh("sh", stdin=_SURVEY.encode()).splitlines())

    def assert_only_ledgers_are_new(self, before):
        def new():
            ledgers = "/var/lib/condor_qacct", f"{_LEDGERS}/ledger.", f"{_LEDGERS}/connections."
            return {thing for thing in self.survey() ^ before if not thing.startswith(ledgers)} - {_LEDGERS}

        with contextlib.suppress(AssertionError):
            self.wait("Docker to tidy up", lambda: not new(), seconds=self.patience / 2)
        assert not sorted(new())

    def probe(self, target=""):
        """The exit status of `doctor --probe`, and the level and text of each of its steps."""
        done = self.attempt(f"condor_docker_net doctor --json --probe {target}")
        return done.returncode, [(f["level"], f["text"]) for f in json.loads(done.stdout) if f["check"] == "probe"]


def two_hosts(request, *options):
    """With tokens, no shared folder and HTCondor's own update intervals, in the version that --pool names."""
    version = "23" if request.config.getoption("--pool") == "23" else "25"
    return own_pool("--two-hosts", "--default-intervals", "--condor", version, *options)


def set_pace(request, *hosts):
    """Shorten the update intervals, or with --real-time wait long enough for two of the shadow's updates."""
    for host in hosts:
        if request.config.getoption("--real-time"):
            host.patience = 2400
        else:
            host.write(f"{CONFIG_D}/60-pace", _PACE)
            host.sh("condor_reconfig")


def pool_warnings(host):
    findings = json.loads(host.attempt("condor_docker_net doctor --json").stdout)
    return " ".join(each["text"] for each in findings if each["check"] == "pool" and each["level"] != "ok")


def accounted(ap, job, source="node", which=0):
    """The job's runs in the access point's ledger, once that source has told of the one with that index."""

    def probe():
        runs = headers.loads(ap.attempt(f"condor_qacct -j {job.id} --json", user="bob").stdout or "[]")
        return runs if runs and source in runs[which]["DockerNetSource"] else None

    return ap.wait(f"job {job.id} in the ledger", probe)


def top(ap, options="", user="bob"):
    return json.loads(ap.sh(f"condor_docker_net top --pool --json {options}", user=user))


def on_node(ep, job):
    """The same job, for what must be done on its execute point."""
    return Job(ep, job.cluster, job.proc, job.folder, job.user)


def stock_pool(*options):
    return own_pool("--stock", *options)


@contextlib.contextmanager
def own_pool(*options):
    """Its two hosts, the execute point first. Meanwhile `sandbox` means this pool, and the usual one is left alone."""
    kind = "vm" if {"--vm", "--platform"} & {*options} else "23" if "23" in options else "25"
    near, far = Host(kind), Host(kind, far=True)
    with mock.patch.dict(os.environ, {POOL_NAME: f"{os.environ.get(POOL_NAME) or 'test'}-site"}):
        try:
            sandbox("down", check=True)
            sandbox("up", *options, check=True)
            near.copy(CHECKOUT / "tests/guest", GUEST)
            near.start_far_server()
            with near.watching_repeats():
                yield near, far
        finally:
            near.disconnect()
            far.disconnect()
            sandbox("down", check=True)
