"""condor_qacct and the exports, on one set of finished jobs. What they should say comes from condor_history."""

import csv
import json
import os
import shlex
import subprocess
import sysconfig
from types import SimpleNamespace

import debian
import headers
import pytest
from harness import MB, PAUSE, MiB, assert_carried, get, put, spike, write_direct

from condor_docker_net.accounting import gridengine

NAME = "=1+1: a,b"
TOTALS = (
    *("NetworkIn", "NetworkOut", "NetworkPacketsIn", "NetworkPacketsOut", "BlkioReadBytes", "BlkioWriteBytes"),
    *("BlkioReads", "BlkioWrites", "MemoryPeakBytes", "NetworkMode", "NetworkAddress", "DockerNetGaps"),
)


def qacct(pool, options, user="bob"):
    return headers.loads(pool.sh(f"condor_qacct {options} --json", user=user))


def settled(pool, job, count=1):
    """The job's runs, once both the access point and the node have told of them."""

    def probe():
        runs = headers.loads(pool.attempt(f"condor_qacct -j {job.id} --json", user="bob").stdout or "[]")
        return runs if len(runs) >= count and all(run["DockerNetSource"] == "ad+node" for run in runs) else None

    return pool.wait(f"job {job.id} in the ledger", probe)


@pytest.fixture(scope="module")
def jobs(running_pool):
    pool = running_pool
    pool.sh(f"head -c {3 * MB} /dev/zero >/tmp/input")
    group = f"physics{pool.sh('date +%s').strip()}"  # a pool that stays up has earlier runs in its ledger
    work = get(5 * MB) + write_direct(8) + spike(60) + python_seconds(1.2) + f"head -c {MB} /dev/zero >result; exit 3"
    submit = {"transfer_input_files": "/tmp/input"}
    evicted = pool.submit(f"grep -qx 'NumShadowStarts = 1' .job.ad || {get(4 * MB)}" + get(2 * MB) + PAUSE, **submit)
    plain = pool.submit(work, batch_name=NAME, accounting_group=f"{group}.cms", **submit)
    docker = pool.submit(put(2 * MB) + "sleep 1", "docker", user="bob", accounting_group=group)
    # When the node holds a job, HTCondor drops the last update.
    held = pool.submit(get(3 * MB), transfer_output_files="missing")
    evicted.received(2 * MB)
    evicted.scratch()
    pool.sh(f"condor_vacate_job {evicted.id}")
    # A shadow that finds its claim gone uses up a number without a run.
    evicted.wait("its second run", lambda ad: ad.get("DockerNetRun", 0) > 1 and (ad.get("NetworkIn") or 0) > 4 * MB)
    pool.sh(f"condor_rm {evicted.id}")
    held.wait("its node's record", lambda ad: "DockerNetSettled" in ad, held_is_fine=True)
    pool.sh(f"condor_rm {held.id}")
    for job in (plain, docker, evicted, held):
        job.history = job.ended()
        job.runs = settled(pool, job, 2 if job is evicted else 1)
    return SimpleNamespace(plain=plain, docker=docker, evicted=evicted, held=held, group=group)


def python_seconds(cpu):
    return f"python3 -c 'import time\nwhile time.process_time() < {cpu}: pass'\n"


@pytest.mark.core
def test_a_finished_run_is_as_in_condor_history(pool, jobs):
    for job in (jobs.plain, jobs.docker):
        (run,), history = job.runs, job.history
        same = (*TOTALS, "GlobalJobId", "Owner", "AcctGroup", "QDate", "JobCurrentStartDate", "ExitCode")
        assert {name: run[name] for name in same} == {name: history.get(name) for name in same}
        assert {name for name in same if run[name] is None} <= {*["MemoryPeakBytes"] * (not pool.has_memory_peak)}
        assert (run["RemoteUserCpu"], run["RemoteSysCpu"]) == (history["RemoteUserCpu"], history["RemoteSysCpu"])
        assert (run["StagedInBytes"], run["StagedOutBytes"]) == (history["BytesRecvd"], history["BytesSent"])
        assert run["RemoteHost"] == history["LastRemoteHost"] and run["VacateReason"] is None
        assert run["CompletionDate"] == pytest.approx(history["CompletionDate"], abs=10 if pool.is_vm else 2)
    (run,) = jobs.plain.runs
    assert_carried(run["NetworkIn"], 5 * MB)
    assert (run["ExitCode"], run["JobBatchName"], run["StagedOutBytes"]) == (3, NAME, MB)


@pytest.mark.core
def test_each_run_of_an_evicted_job_shows_once(pool, jobs):
    first, second = qacct(pool, f"-j {jobs.evicted.cluster}")
    assert (first["DockerNetRun"], second["DockerNetRun"]) == (1, jobs.evicted.history["NumShadowStarts"])
    assert_carried(first["NetworkIn"], 2 * MB)
    assert_carried(second["NetworkIn"], 6 * MB)
    assert first["NetworkIn"] + second["NetworkIn"] == jobs.evicted.history["CumulativeNetworkIn"]
    each = jobs.evicted.history["BytesRecvd"] / 2
    assert (first["StagedInBytes"], second["StagedInBytes"]) == (each, None if pool.kind == "23" else each)
    assert first["VacateReason"] and second["VacateReason"]
    assert pool.sh(f"condor_qacct -j {jobs.evicted.id}", user="alice").count("=" * 62 + "\n") == 2


def test_htcondors_own_epoch_history_gives_the_same_runs_and_so_adds_nothing(pool, jobs):
    pool.sh("condor_docker_net ingest $(condor_config_val JOB_EPOCH_HISTORY)*; condor_docker_net ingest")
    assert qacct(pool, f"-j {jobs.evicted.id}") == jobs.evicted.runs


def test_the_nodes_record_fills_what_the_ad_lacks(pool, jobs):
    (run,) = jobs.held.runs
    assert (jobs.held.history["DockerNetState"], jobs.held.history["NetworkIn"]) == ("final", run["NetworkIn"])
    assert_carried(run["NetworkIn"], 3 * MB)
    assert run["DockerNetState"] == "final" and "missing" in run["VacateReason"]


def test_grid_engines_habits(pool, jobs):
    (run,) = jobs.plain.runs
    text = pool.sh(f"condor_qacct -j {shlex.quote(NAME)} -g {jobs.group}", user="bob")
    shown = {line.split()[0]: line.split()[1] for line in text.splitlines()[1:]}
    assert (shown["jobnumber"], shown["exit_status"], shown["net_in"]) == (jobs.plain.id, "3", str(run["NetworkIn"]))
    assert qacct(pool, f"-j '=1*' -g {jobs.group} -o alice -h POOL -d 1") == [run]
    sums = qacct(pool, f"-o -g {jobs.group} -b yesterday -e today")
    assert [(row["Owner"], row["Runs"], row["NetworkOut"]) for row in sums] == [
        ("bob", 1, jobs.docker.history["NetworkOut"]),
        ("alice", 1, jobs.plain.history["NetworkOut"]),
    ]
    assert qacct(pool, f"-g {jobs.group} -e yesterday") == []
    unknown = pool.attempt("condor_qacct -j 999999999", user="bob")
    assert (unknown.returncode, unknown.stdout) == (1, "") and "not found" in unknown.stderr
    (row,) = csv.DictReader(pool.sh(f"condor_qacct -j {jobs.plain.id} --csv", user="bob").splitlines())
    assert (row["JobBatchName"], row["NetworkIn"]) == ("'" + NAME, str(run["NetworkIn"]))


def test_a_user_cannot_change_the_ledger_and_doctor_is_content(pool, jobs):
    assert pool.sh("find /var/lib/condor_qacct -writable", user="alice") == ""
    findings = json.loads(pool.sh("condor_docker_net doctor --json"))
    assert [finding["level"] for finding in findings if finding["check"] == "ledger"] == ["ok"]


def test_a_user_plots_a_run(pool, jobs):
    picture = pool.sh(f"cd; condor_qacct -j {jobs.plain.id} --plot run.svg; cat run.svg", user="bob")
    for label in (f"Job {jobs.plain.id} ({NAME}) of alice", "received: 5.0 MB", "anonymous and shared: up to"):
        assert label in picture
    assert jobs.plain.runs[0]["BlkioWriteBytes"] >= 8 * MiB


def test_another_host_reads_the_exports_and_a_second_export_adds_nothing(pool, jobs):
    folder = pool.sh("mktemp -d").strip()
    first, again = (json.loads(pool.sh(f"chmod 755 {folder}; condor_docker_net export {folder} --json")) for _ in "12")
    assert [done["records"] >= 5 for done in first] == [True, True]
    assert [done["records"] for done in again] == [0, 0]
    there = pool.sh(f"PATH=/usr/local/bin condor_qacct -f {folder} -j {jobs.evicted.id} --json", user="bob", far=True)
    assert json.loads(there) == jobs.evicted.runs


def test_debians_qacct_reads_the_gridengine_export(pool, jobs, tmp_path):
    root = debian.unpack("gridengine-client", tmp_path / "root")
    cell = tmp_path / "default/common"
    cell.mkdir(parents=True)
    (cell / "act_qmaster").write_text("localhost\n")
    settings = {"admin_user": "none", "default_domain": "none", "ignore_fqdn": "false", "security_mode": "none"}
    settings |= dict.fromkeys(("spooling_method", "spooling_lib", "spooling_params", "binary_path"), "none")
    (cell / "bootstrap").write_text("".join(f"{k} {v}\n" for k, v in (settings | {"qmaster_spool_dir": "/"}).items()))
    # condor_submit cannot put a line's end into a name, but a program's file name may have one.
    odd = jobs.plain.runs[0] | {"ClusterId": 999_999, "JobBatchName": "one\ntwo:3"}
    odd_line = gridengine.line({name: value for name, value in odd.items() if value is not None})
    (tmp_path / "accounting").write_text(pool.sh("condor_docker_net export --format gridengine", user="bob") + odd_line)
    libraries = f"{root}/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    environment = os.environ | {"SGE_ROOT": str(tmp_path), "SGE_QMASTER_PORT": "1", "LD_LIBRARY_PATH": libraries}

    def real_qacct(job):
        command = [root / "usr/lib/gridengine/qacct", "-f", tmp_path / "accounting", "-j", str(job.cluster)]
        text = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        blocks = text.split("=" * 62 + "\n")[1:]
        return [{line[:13].strip(): line[13:].strip() for line in block.splitlines()} for block in blocks]

    (shown,), history = real_qacct(jobs.plain), jobs.plain.history
    assert (shown["jobname"], shown["owner"], shown["hostname"]) == (NAME.replace(":", "_"), "alice", "pool")
    assert (shown["exit_status"].split()[0], shown["failed"], shown["group"]) == ("3", "0", history["AcctGroup"])
    assert float(shown["cpu"].rstrip("s")) == history["RemoteUserCpu"] + history["RemoteSysCpu"]
    assert int(shown["ru_oublock"]) == history["BlkioWriteBytes"] // 512
    assert f"NetworkIn={history['NetworkIn']}," in shown["category"]
    assert real_qacct(SimpleNamespace(cluster=999_999)) == [shown | {"jobname": "one_two_3", "jobnumber": "999999"}]
    assert [run["failed"].split()[0] for run in real_qacct(jobs.evicted)] == ["100", "100"]


def test_our_attributes_pass_through_condor_adstash_as_numbers(pool, jobs):
    folder = pool.sh("mktemp -d").strip()
    pool.sh(
        f"cd {folder}; mkdir out; condor_docker_net export --format adstash >fields.json\n"
        "condor_adstash --standalone --schedd_history --interface jsonfile --json_dir out --checkpoint_file at "
        "--log_file log --custom_field_properties fields.json"
    )
    documents = json.loads(pool.sh(f"cat $(grep -l '\"{jobs.plain.history['GlobalJobId']}\"' {folder}/out/*.json)"))
    (document,) = (one for one in documents if one["GlobalJobId"] == jobs.plain.history["GlobalJobId"])
    names = (*TOTALS, "CumulativeNetworkIn", "DockerNetState")
    assert {name: document[name] for name in names} == {name: jobs.plain.history[name] for name in names}
