"""One site's story: a stock cluster with hooks of its own, `setup`, and the removal. Each test needs those before."""

import json
import re
from fnmatch import fnmatchcase

import pytest
from grid import BURN, DOCKER, cluster
from harness import CHECKOUT, GUEST, LIBEXEC, MB, PAUSE, assert_carried, get
from shipped import SHIPPED, VENV, download_dependencies, pip, pip_install

pytestmark = [pytest.mark.gridengine, pytest.mark.slow]
CONFIGURATION = "qconf -sconfl || :; qconf -sconf global; qconf -sc; qconf -sq all.q; qconf -se pool | grep ^complex"
SHEPHERD = "#!/bin/sh -p\necho site >>/tmp/shepherds\nexec /usr/lib/gridengine/sge_shepherd -bg\n"
SENSOR = """#!/bin/sh
while read line && test "$line" != quit; do printf '%s\\n' begin pool:licences:$(cat /tmp/licences) end; done
"""
HOOKING_IN = """cd /tmp; echo 0 >licences
(qconf -sc; echo licences lic INT '>=' NO NO 0 0) >complexes; qconf -Mc complexes
qconf -sconf | sed '/^shepherd_cmd/d; /^load_sensor/d' >global
printf '%s /usr/local/bin/site-%s\\n' shepherd_cmd shepherd load_sensor sensor >>global; qconf -Mconf global
qconf -mattr queue load_thresholds licences=5 all.q"""
WORK = f"{DOCKER} sh -c '{BURN.format(3)}'\n"


@pytest.fixture(scope="module")
def running_grid(request):
    with cluster(request, "--stock") as grid:
        grid.write("/usr/local/bin/site-shepherd", SHEPHERD, "755")
        grid.write("/usr/local/bin/site-sensor", SENSOR, "755")
        grid.sh(HOOKING_IN)
        grid.wait("the site's sensor", lambda: "licences" in grid.sh("qhost -F") and grid.is_open())
        with grid.background("sleep 3600", user="alice") as grid.neighbour:
            yield grid


def observe(grid):
    namespaces = grid.sh(f"readlink /proc/{grid.neighbour}/ns/*").split()
    variables = f"NEIGHBOUR={grid.neighbour} NEIGHBOUR_NAMESPACES='{','.join(namespaces)}'"
    job = grid.qsub(f"{variables} python3 {GUEST}/observe.py; exit")
    job.succeeded()
    # What differs between any two jobs: the number, the folder, and the group by which execd knows it.
    seen = json.loads(re.sub(r"(?<=home/alice/)job\d+", "", job.output()))
    numbered = rf"(?<![\d.]){job.number}(?!\d)"
    names = (
        "environment JOB_",
        "environment TMP",
        "environment PATH",
        "environment SGE_JOB_SPOOL_DIR",
        "process cmdline",
        "descriptor",
    )
    seen |= {name: re.sub(numbered, "", value) for name, value in seen.items() if name.startswith(names)}
    return seen | {"status Groups": [re.sub(r"654\d\d", "", group) for group in seen["status Groups"]]}


def test_stock_grid_engine_bills_a_container_nothing(grid):
    assert grid.qsub(WORK).succeeded()["cpu"] < 1
    grid.stock, grid.configuration, grid.before = observe(grid), grid.sh(CONFIGURATION), grid.survey()


def test_a_dry_run_changes_nothing_and_setup_leaves_a_running_job_alone(grid, tmp_path):
    pip("wheel", "--no-deps", "-w", tmp_path / "wheels", CHECKOUT)
    download_dependencies(tmp_path / "wheels", grid)
    grid.copy(tmp_path, SHIPPED)
    grid.sh(f"python3 -m venv {VENV}")
    pip_install(grid, "condor_docker_net")
    grid.sh(f"ln -s {VENV}/bin/condor_* /usr/local/bin")
    said = grid.sh("condor_docker_net setup --dry-run")
    assert "would add docker_net_down=1 to the load_thresholds of all.q@pool" in said and "site-shepherd" in said
    assert (grid.sh(CONFIGURATION), grid.sh(f"test ! -e {LIBEXEC}")) == (grid.configuration, "")
    early = grid.qsub(PAUSE).paused()
    grid.sh("condor_docker_net setup")
    assert "qconf" not in grid.sh("condor_docker_net setup --scheduler gridengine")
    early.resume()
    early.succeeded()
    assert grid.qsub(WORK).succeeded()["cpu"] > 1.9
    assert "problem" not in grid.sh("condor_docker_net doctor --probe")
    assert "set up for Grid Engine" in grid.attempt("condor_docker_net setup --scheduler htcondor").stderr


def test_the_sites_shepherd_sensor_and_threshold_go_on_working(grid):
    grid.sh("rm /tmp/shepherds")
    with grid.changed("echo 7 >/tmp/licences", "echo 0 >/tmp/licences"):
        grid.wait("the site's alarm", lambda: not grid.is_open())
        job = grid.qsub(get(MB))
    assert_carried(job.succeeded()["ru_msgrcv"], MB)
    assert grid.sh("cat /tmp/shepherds") == "site\n"


def test_doctor_notices_what_the_site_has_changed_since_and_setup_follows(grid):
    change = "qconf -mattr queue load_thresholds licences={} all.q"
    with grid.changed(change.format(9), f"{change.format(5)}; condor_docker_net setup"):
        assert "the load_thresholds of all.q@pool" in grid.attempt("condor_docker_net doctor").stdout
        grid.sh("condor_docker_net setup; condor_docker_net doctor")
        assert re.search(r"load_thresholds +licences=9.docker_net_down=1\n", grid.sh("qconf -sq all.q@pool"))


@pytest.mark.parametrize(("mode", "column"), [("node", "node"), ("nat", "privileged")])
def test_a_job_observes_what_it_does_on_stock_but_for_the_table(grid, mode, column):
    with grid.knobs(f"DOCKER_NET_DEFAULT_MODE = {mode}"):
        ours = observe(grid)
        grid.qsub("qstat; qsub -b y -o /dev/null -j y true").succeeded()  # qmaster on this node checks who calls
    rows = [line.split("|")[1:3] for line in (CHECKOUT / "docs/sameness.md").read_text().splitlines() if "| `" in line]
    known = [
        p for names, ways in rows if re.search(f"{column}|all|Grid Engine", ways) for p in re.findall("`(.*?)`", names)
    ]
    changed = {
        name if name in ours else f"missing {name}": (grid.stock.get(name), ours.get(name))
        for name in {*grid.stock, *ours}
    }
    assert len(grid.stock) > 300
    assert {
        n: pair for n, pair in changed.items() if pair[0] != pair[1] and not any(fnmatchcase(n, p) for p in known)
    } == {}


def test_removal_waits_for_a_running_job_and_restores_the_configuration(grid):
    job = grid.qsub(f"{get(MB)}docker run -d sandbox/busybox sleep 999\n{PAUSE}").paused()
    assert "would restore the configuration of pool" in grid.sh("condor_docker_net setup --remove --dry-run")
    assert "jobs are still running" in grid.attempt("condor_docker_net setup --remove --timeout 1").stderr
    assert grid.qsub(get(MB)).succeeded()["ru_msgrcv"] == 0
    job.resume()
    assert_carried(job.succeeded()["ru_msgrcv"], MB)
    assert "kept the ledger" in grid.sh("condor_docker_net setup --remove")
    assert grid.sh(CONFIGURATION) == grid.configuration
    grid.sh("rm -r /etc/condor_docker_net")  # the admin's knobs
    grid.assert_only_ledgers_are_new(grid.before)
    assert observe(grid) == grid.stock
