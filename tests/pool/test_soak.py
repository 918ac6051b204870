"""A seeded mix of crashes under a stream of jobs. `make soak` runs it at full length."""

import collections
import json
import random
import time

import headers
import pytest
from harness import DAEMON, INGEST, MB, MiB, assert_carried, get, write_direct
from jobs import COMPLETED, HELD, Job

# Not the one that a starting startd asks what it can do: without that answer it matches no job, with or without us.
STARTER = "^condor_starter -f "
# Nor the fork of a starter that transfers files. If that is killed just after the input has arrived, HTCondor runs the
# job and returns none of its output, with or without us.
KILL_STARTER = f"pkill -9 -n -P $(pgrep -ox condor_startd) -f '{STARTER}'"
FAULTS = {
    "daemon": (10, f"pkill -9 -of '{DAEMON}'"),
    "starter": (6, KILL_STARTER),
    "dockerd": (1, "pkill -9 -x dockerd; sandbox-service start docker"),
    "startd": (1, "pkill -9 -x condor_startd"),
}
# A long run also has these, and a limit that the jobs share. In CI, shipping/test_outages.py stands in for them.
LONG = 100
POOL_FAULTS = {
    "collector": (1, "pkill -9 -x condor_collecto"),
    "schedd": (1, "pkill -9 -x condor_schedd"),
    "ingest": (2, f"pkill -9 -f '{INGEST}'"),
}
# After a failed pull, as when dockerd has just died, a starter asks once for a hold and then waits to be stopped. If
# the schedd dies before it has noted the hold, the starter waits for ever, with or without us, and ignores a vacate.
END_STRANDED = f"""for pid in $(pgrep --older 60 -f '{STARTER}'); do
    if tail -n 30 /var/log/condor/StarterLog.slot* | grep -q "(pid:$pid) Cannot pull image"; then
        kill -9 $pid && echo $pid
    fi
done"""
SHARING = "DOCKER_NET_NODE_LIMIT = 1000"
PAYLOAD = 2 * MB
QUICK_RESTARTS = "RECONNECT_BACKOFF_CEILING = 2" + "".join(
    f"\nMASTER_{name}_BACKOFF_CONSTANT = 1\nMASTER_{name}_BACKOFF_CEILING = 1"
    for name in ("STARTD", "SCHEDD", "COLLECTOR")
)


def final_run(pool, job):
    runs = headers.loads(pool.attempt(f"condor_qacct -j {job.id} --json").stdout or "[]")
    return runs[-1] if runs and runs[-1]["DockerNetSource"] == "ad+node" else None


def waiting(pool, columns):
    """The queue, as soon as the schedd answers."""
    query = f"condor_q -allusers -json -attributes {columns}"
    done = pool.wait("the schedd", lambda: not (done := pool.attempt(query)).returncode and done)
    return json.loads(done.stdout or "[]")


def growth(memory):
    """The last daemon's memory halfway through its jobs and at their end, and how many jobs came between."""
    lives = [(left, size) for left, pid, size in memory if pid == memory[-1][1]]
    left, size = next(sample for sample in lives if sample[0] <= lives[0][0] / 2 or sample == lives[-1])
    return size, lives[-1][1], left - lives[-1][0]


@pytest.mark.faults
def test_crashes_lose_nothing(pool, pytestconfig):
    count, seed = pytestconfig.getoption("--soak-jobs"), pytestconfig.getoption("--soak-seed")
    chance = random.Random(seed)
    pool.run("true", "docker")
    pool.empty()
    before = pool.inventory()
    began, clock = time.monotonic(), float(pool.sh("date +%s.%N")) - time.time()
    script = get(PAYLOAD // 2) + write_direct(2) + 'sleep "$1"\n' + get(PAYLOAD // 2) + "echo done"
    options = {"arguments": "$INT(Pause)", "Pause": "$(Process) % 4", "job_lease_duration": 20, "count": count // 2}
    options["priority"] = "-$(Process)"  # the two kinds take turns, or the kills would end before Docker's jobs begin
    faults, holds, highest, last, reached = collections.Counter(), set(), {}, {}, {}
    starters_killed, outages, memory, stranded = [], [], [], set()
    kinds = FAULTS | POOL_FAULTS if count >= LONG else FAULTS
    with (
        # These go last: taking the limit away restarts the startd, which after many kills would wait half an hour.
        pool.configured(QUICK_RESTARTS, setup=True, name="59-restarts"),
        pool.configured(SHARING * (count >= LONG), setup=True),
    ):
        clusters = [pool.submit(script, universe, **options)[0] for universe in ("vanilla", "docker")]
        ours = " || ".join(f"ClusterId == {job.cluster}" for job in clusters)
        # One of each first, so that a short run has them all.
        plan = [*chance.sample(list(kinds), len(kinds))]
        plan += chance.choices(list(kinds), [weight for weight, _ in kinds.values()], k=count // 4)
        columns = "ClusterId,ProcId,JobStatus,HoldReason,NetworkIn,DockerNetRun,DockerNetRunStart,JobCurrentStartDate"
        while queue := waiting(pool, columns):
            assert time.monotonic() - reached.setdefault(len(queue), time.monotonic()) < 180, "the jobs do not end"
            for ad in queue:
                key, shown = (ad["ClusterId"], ad["ProcId"]), ad.get("NetworkIn") or 0
                # Edits arrive one by one. Until the last, which declares the run, a total may be that of any run.
                if ad.get("DockerNetRunStart") == ad.get("JobCurrentStartDate"):
                    key += (ad.get("DockerNetRun"),)
                    assert shown >= last.get(key, 0), f"the total of {key} fell"
                    last[key] = shown
                highest[key] = max(shown, highest.get(key, 0))
                if ad["JobStatus"] == HELD:  # HTCondor holds a Docker job whose dockerd died, with or without us
                    assert key[0] == clusters[1].cluster and "docker_net" not in ad["HoldReason"], ad
                    holds.add((key, ad["HoldReason"]))
                    pool.attempt(f"condor_release {key[0]}.{key[1]}")
            if daemon := pool.attempt(f"ps -o pid=,rss= -p $(pgrep -of '{DAEMON}')").stdout.split():
                memory.append((len(queue), daemon[0], int(daemon[1]) * 1024))
            stranded.update(pool.attempt(END_STRANDED).stdout.split())
            time.sleep(chance.uniform(0.3, 3))
            if plan and pool.attempt(f"pgrep -f '{STARTER}'").stdout:
                struck = time.time()
                hit = not pool.attempt(kinds[plan[0]][1]).returncode  # else its target is not back yet
                if plan[0] == "dockerd":
                    outages.append((struck + clock, time.time() + clock))
                if hit and plan[0] == "schedd":  # which loses its last 5 s of updates, to HTCondor's attributes too
                    last.clear()
                if hit and plan[0] in ("starter", "startd"):
                    starters_killed.append(time.time() + clock)
                faults.update([plan.pop(0)] if hit else [])
        pool.wait_healthy()
        pool.empty()
        pool.forget_dead_slots()

    assert set(faults) == set(kinds), "the jobs ended before each fault had struck"
    history = pool.ads(f"condor_history -constraint '{ours}'")
    if faults["schedd"]:  # one that dies between writing a job's history and dropping the job writes it again
        history = list({ad["GlobalJobId"]: ad for ad in reversed(history)}.values())
    rows = pool.ledger(ours.replace("ClusterId ==", "cluster =").replace("||", "OR"))
    records = {(row["cluster"], row["proc"], row["run_number"]): row for row in rows}
    assert len(records) == len(rows), "a run has two records"
    assert len(history) == count // 2 * 2 and all(ad["JobStatus"] == COMPLETED for ad in history)
    for key, seen in highest.items():
        counted = [row["network_in"] or 0 for run, row in records.items() if run[: len(key)] == key]
        assert seen <= max(counted, default=0), f"the ad of {key} showed more than the ledger has"
    # The exit code is not enough: HTCondor reports 0 for a container whose start was cut short by dockerd's death.
    finished = {job.cluster: pool.sh(f"cd {job.folder}; grep -lx done out.*").split() for job in clusters}
    failed = [ad for ad in history if ad.get("ExitCode") != 0 or f"out.{ad['ProcId']}" not in finished[ad["ClusterId"]]]
    for ad in failed:  # only a container that died with its dockerd may fail, and it does so without us too
        assert ad["ClusterId"] == clusters[1].cluster and ad.get("ExitCode") != 1, ad
        assert any(ad["JobCurrentStartDate"] <= back and down <= ad["CompletionDate"] + 1 for down, back in outages), ad
    assert len(failed) <= 8 * faults["dockerd"], "more than the slots could hold"
    for ad in (ad for ad in history if ad not in failed):
        record = records[max(key for key in records if key[:2] == (ad["ClusterId"], ad["ProcId"]))]
        # A schedd that reconnects to a run counts another shadow for it.
        assert 0 <= ad["NumShadowStarts"] - record["run_number"] <= faults["schedd"], record
        assert_carried(record["network_in"], PAYLOAD)
        assert 2 * MiB <= record["write_bytes"] <= 3 * MiB, record
        if ad.get("DockerNetState") != "final" and any(abs(record["ended"] - when) < 3 for when in starters_killed):
            # A starter that dies just after it has told of the exit sends no more, and the job leaves the queue.
            job = Job(pool, ad["ClusterId"], ad["ProcId"], None, "alice")
            ad = pool.wait("its record", lambda job=job: final_run(pool, job))
        assert (ad.get("DockerNetState"), ad.get("NetworkIn")) == ("final", record["network_in"]), record
    pool.sh("docker container prune -f")  # those of killed starters, which HTCondor removes at its next start
    pool.assert_as_before(before)
    halfway, at_end, between = growth(memory)
    assert count < LONG or (between > count / 10 and at_end - halfway < 3 * MB), "the daemon's memory is not flat"
    final = sum(ad.get("DockerNetState") == "final" for ad in history)
    print(
        f"soak: seed {seed}, {len(history)} jobs in {time.monotonic() - began:.0f} s, kills {dict(faults)}, "
        f"{len(rows)} records, {final} final in the ad, {len(failed)} died with dockerd, {len(holds)} held by HTCondor",
        f"{len(stranded)} starters that HTCondor stranded after a failed pull",
        f"the daemon's memory: {halfway / MB:.1f} MB, and {at_end / MB:.1f} MB after its last {between} jobs",
        *sorted({reason for _, reason in holds}),
        sep="\n",
    )
