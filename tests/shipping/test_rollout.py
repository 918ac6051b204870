"""One site's story, on an access point and an execute point that are separate hosts. Each test needs those before."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from harness import CHECKOUT, CONFIG_D, LIBEXEC, MB, PAUSE, PORT, WHO, assert_carried, fails, get
from jobs import IDLE
from shipped import SHIPPED, VENV, copy_source, download_dependencies, make_repository, pip, pip_install
from sites import stock_pool

from condor_docker_net import __version__

pytestmark = pytest.mark.slow

UNIVERSES = ("vanilla", "docker")
NEXT = f"{__version__}.post1"
TRIAL = f"{CONFIG_D}/60-trial"


def _repository(folder):
    """The working tree, and a next release of it whose launcher's plans and daemon both differ."""
    copy_source(folder)
    (folder / "condor_docker_net/__init__.py").write_text(f'__version__ = "{NEXT}"\n')
    plan = folder / "condor_docker_net/schedulers/htcondor/hooks/finish.py"
    plan.write_text(plan.read_text().replace("return [end]", "return [step('run', '/opt/shipped/note'), end]"))
    (note := folder.with_name("note")).write_text("#!/bin/sh\necho ran >>/tmp/next-finish\n")
    note.chmod(0o755)
    make_repository(folder, "next")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    shipped = tmp_path_factory.mktemp("shipped")

    def prepare():
        pip("wheel", "--no-deps", "-w", shipped / "wheels", CHECKOUT)
        _repository(shipped / "repository")

    threads = ThreadPoolExecutor()
    preparing = threads.submit(prepare)
    with threads, stock_pool("--two-hosts") as (ep, ap):
        preparing.result()
        download_dependencies(shipped / "wheels", ep)
        ep.sh(f"python3 -m venv {VENV}")
        ep.copy(shipped, SHIPPED)
        yield SimpleNamespace(ep=ep, ap=ap, before={host: host.survey() for host in (ep, ap)})


def on(host, job):
    """The same job, for what is done on another host."""
    twin = copy.copy(job)
    twin.pool = host
    return twin


def test_a_wheel_installs_and_each_host_gets_its_own_part(site):
    site.ep.write(TRIAL, "DOCKER_NET_OPT_IN = true\n")
    pip_install(site.ep, "/opt/shipped/wheels/condor_docker_net-*.whl")

    def install(host):
        host.sh(f"ln -s {VENV}/bin/condor_docker_net {VENV}/bin/condor_qacct /usr/local/bin")
        host.sh("condor_docker_net setup")
        return host.sh(f"cd {CONFIG_D}; ls *docker_net*").split()

    with ThreadPoolExecutor() as threads:
        dropins = list(threads.map(install, (site.ep, site.ap)))
    assert dropins == [["99-condor_docker_net-ep.conf"], ["99-condor_docker_net-ap.conf"]]
    assert site.ap.attempt("condor_docker_net status").returncode == 1
    site.ep.wait_healthy()
    machine = site.ap.machine()
    assert (machine["Machine"], machine["DockerNetVersion"], machine["DockerNetOptIn"]) == ("pool", __version__, True)
    site.ap.sh("condor_docker_net doctor")


def test_a_trial_counts_the_jobs_that_opt_in_and_leaves_the_others_alone(site):
    look = "busybox ip -o -4 address\n" + get(2 * MB)
    inside = [site.ap.submit(look, universe, my_WantDockerNet="true") for universe in UNIVERSES]
    outside = [site.ap.submit(look, universe) for universe in UNIVERSES]
    isolated = site.ap.submit(fails(WHO), my_OutboundConnectivity="false")
    for job in inside:
        ad = job.succeeded()
        assert_carried(ad["NetworkIn"], 2 * MB)
        assert ad["GlobalJobId"].startswith("far#") and ad["LastRemoteHost"].endswith("@pool")
        assert ad["DockerNetState"] == "final" and "198.18." in job.output()
    for job, address in zip(outside, ("192.0.2.1/", "172.17."), strict=True):
        assert not {"NetworkIn", "DockerNetState", "ChirpDockerNetState"} & job.succeeded().keys()
        assert address in job.output()
    assert isolated.succeeded()["NetworkMode"] == "none"
    assert sorted(run["cluster"] for run in site.ep.ledger()) == [job.cluster for job in (*inside, isolated)]

    def accounted():
        return json.loads(site.ap.attempt(f"condor_qacct -j {inside[0].id} --json").stdout or "[]")

    assert_carried(site.ap.wait("the access point's ledger", accounted)[0]["NetworkIn"], 2 * MB)


def test_in_a_trial_only_jobs_that_opt_in_wait_for_the_daemon(site):
    with site.ep.daemon_down():
        site.ep.wait_problem("does not answer")
        waiting = site.ap.submit(get(MB), my_WantDockerNet="true")
        for job in [site.ap.submit(get(MB), universe) for universe in UNIVERSES]:
            assert job.succeeded()["NumShadowStarts"] == 1
        ad = waiting.ad()
        assert ad["JobStatus"] == IDLE and not ad.get("NumShadowStarts")
    site.ep.sh(f"rm {TRIAL}; condor_reconfig")
    assert_carried(waiting.succeeded()["NetworkIn"], MB)  # before the next test closes the firewall


def test_the_probe_reports_what_works_and_what_does_not(site):
    ep = site.ep
    status, steps = ep.probe()
    assert (status, [level for level, _ in steps]) == (0, ["ok"] * 3)
    assert "reached 192.0.2.2 port 9618" in steps[2][1]
    assert_carried(int(steps[1][1].split()[-1].replace(",", "")), MB)
    reject = "nft 'add table inet site; add chain inet site f { type filter hook forward priority 0; }'"
    reject += "; nft add rule inet site f ip daddr 192.0.2.2 reject"
    with ep.changed(reject, "nft delete table inet site"):
        status, steps = ep.probe(f"far:{PORT}")
    assert (status, steps[2][0]) == (1, "problem") and "the namespace does not" in steps[2][1]
    status, steps = ep.probe("far:9")
    assert (status, steps[2][0]) == (0, "warning") and "the node itself cannot" in steps[2][1]
    assert "cdnetprobe" not in ep.sh("ip -br link")


def test_an_upgrade_from_a_git_url_keeps_running_jobs_links_and_totals(site):
    ep, ap = site.ep, site.ap
    script = get(5 * MB) + PAUSE + get(5 * MB) + "echo done"
    jobs = [ap.submit(script, universe) for universe in UNIVERSES]
    site.running = [ap.submit(get(MB) + PAUSE + get(MB) + "echo done >result; exit 5", u) for u in UNIVERSES]
    for job in jobs + site.running:
        on(ep, job).scratch()
    old = ep.sh("ip -o link | grep cdnet | cut -d: -f1,2"), ep.daemon_pid(), ep.sh(f"pgrep -f '{LIBEXEC}/[c]ron'")
    ep.sh("install -m 666 /dev/null /tmp/next-finish")
    pip_install(ep, "git+file:///opt/shipped/repository@next")
    assert f"restarted the daemon, which was version {__version__}" in ep.sh("condor_docker_net setup")
    assert ep.sh("ip -o link | grep cdnet | cut -d: -f1,2") == old[0] and ep.daemon_pid() != old[1]
    for job in jobs:
        on(ep, job).resume()
    for job in jobs:
        ad = job.succeeded()
        assert_carried(ad["NetworkIn"], 10 * MB)
        assert (ad["NumShadowStarts"], ad["DockerNetState"], job.output()) == (1, "final", "done\n")
        assert on(ep, job).records()[0]["network_in"] == ad["NetworkIn"]
    assert ep.sh("cat /tmp/next-finish") == "ran\nran\n"
    ep.wait("the new version in the machine ad", lambda: ap.machine().get("DockerNetVersion") == NEXT)
    assert ep.sh(f"pgrep -f '{LIBEXEC}/[c]ron'") != old[2]


def test_setup_restarts_the_daemon_for_other_code_of_the_same_version_and_only_then(site):
    assert "restarted" not in site.ep.sh("condor_docker_net setup")
    site.ep.sh(f"echo >>$(echo {VENV}/lib/*/site-packages/condor_docker_net/daemon/main.py)")
    old = site.ep.daemon_pid()
    assert "restarted the daemon" in site.ep.sh("condor_docker_net setup")
    assert site.ep.daemon_pid() not in ("", old)
    assert [name.rpartition("-")[0] for name in site.ep.sh(f"ls {LIBEXEC}/code").split()] == [NEXT, NEXT]


def test_a_removal_that_times_out_removes_nothing_and_can_be_called_off(site):
    done = site.ep.attempt("condor_docker_net setup --remove --timeout 0.1")
    assert done.returncode == 1 and "jobs are still running after 0.1 s: 2" in done.stderr
    site.ep.wait("the closed node", lambda: site.ap.machine().get("DockerNetRemoving"))
    assert "called off the removal" in site.ep.sh("condor_docker_net setup")
    site.ep.sh("condor_docker_net doctor")


def test_a_removal_lets_running_jobs_finish_and_leaves_only_the_ledgers(site):
    ep, ap = site.ep, site.ap
    assert "Traceback" not in ep.sh("cat /var/log/condor_docker_net/daemon.log")
    assert {"network condor_docker_net", "table inet condor_docker_net", LIBEXEC} <= ep.survey()
    ep.sh("(condor_docker_net setup --remove; echo status $?) </dev/null >/tmp/removal 2>&1 &")
    ep.wait("the node to close", lambda: "waiting for the running jobs: 2" in ep.attempt("cat /tmp/removal").stdout)
    late = [ap.submit("busybox ip -o -4 address\n" + get(MB), universe) for universe in UNIVERSES]
    for job in site.running:
        on(ep, job).resume()
    for job in site.running:
        ad = job.ended()
        assert (ad["ExitCode"], ad["DockerNetState"], ap.sh(f"cat {job.folder}/result")) == (5, "final", "done\n")
        assert_carried(ad["NetworkIn"], 2 * MB)
    ep.wait("the removal", lambda: "status" in ep.sh("cat /tmp/removal"))
    assert ep.sh("cat /tmp/removal").endswith("status 0\n"), ep.sh("cat /tmp/removal")
    ap.sh("condor_docker_net setup --remove")

    for job in late:
        assert "NetworkIn" not in job.succeeded() and "198.18." not in job.output()
    machine = ap.wait("the machine ad", ap.machine)
    assert not [name for name in machine if "DockerNet" in name or "Bandwidth" in name]
    for host in (ep, ap):
        host.assert_only_ledgers_are_new(site.before[host])
        assert host.sh("condor_docker_net setup --remove") == "nothing to remove\n"
    for job in site.running:
        assert_carried(on(ep, job).records()[0]["network_in"], 2 * MB)
        assert_carried(json.loads(ap.sh(f"condor_qacct -j {job.id} --json"))[0]["NetworkIn"], 2 * MB)
