"""One submitted job, as a test follows it."""

import json

import headers

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5


def _flattened(entry):
    """What tests need of a journal entry, under the names of version 1."""
    if entry["version"] == 1:
        return entry["run"]
    spec, parts = entry["run"]["spec"], entry["parts"]
    cgroup = parts["cgroup"]["path"] or spec["cgroup"]
    return spec | {"starter": spec["supervisor"][0], "link": parts["link"]["link"], "cgroup": cgroup}


class Job:
    def __init__(self, pool, cluster, proc, folder, user):
        self.pool, self.cluster, self.proc, self.folder, self.user = pool, cluster, proc, folder, user
        self.id = f"{cluster}.{proc}"

    def ad(self):
        """From the queue, or else from the history."""
        script = f'ad=$(condor_q {self.id} -json); printf %s "${{ad:-$(condor_history {self.id} -limit 1 -json)}}"'
        return (headers.loads(self.pool.sh(script).strip() or "[]") or [{}])[0]

    def wait(self, what, condition, held_is_fine=False):
        def probe():
            ad = self.ad()
            if ad and condition(ad):
                return ad
            assert held_is_fine or ad.get("JobStatus") != HELD, f"held, before {what}: {ad.get('HoldReason')}"
            assert ad.get("JobStatus") not in (COMPLETED, REMOVED) or self._queued(), f"ended before {what}: {self}"
            return None

        return self.pool.wait(f"job {self.id}: {what}", probe)

    def _queued(self):
        return self.pool.sh(f"condor_q {self.id} -af ClusterId")

    def __str__(self):
        return self.pool.attempt(f"cd {self.folder}; tail -n 30 log out.{self.proc} err.{self.proc}").stdout

    def ended(self):
        self.wait("its end", lambda ad: ad["JobStatus"] in (COMPLETED, REMOVED))
        return self.pool.wait("the history", lambda: self.pool.ads(f"condor_history {self.id} -limit 1"))[0]

    def succeeded(self):
        ad = self.ended()
        assert ad.get("ExitCode") == 0, str(self)
        return ad

    def held(self):
        return self.wait("the hold", lambda ad: ad["JobStatus"] == HELD)

    def received(self, count):
        return self.wait(f"NetworkIn >= {count}", lambda ad: (ad.get("NetworkIn") or 0) >= count)

    def output(self):
        return self.pool.sh(f"cat {self.folder}/out.{self.proc}")

    def log(self):
        return self.pool.sh(f"cat {self.folder}/log")

    def records(self, count=1):
        def probe():
            rows = self.pool.ledger(f"cluster = {self.cluster} AND proc = {self.proc}")
            return rows if len(rows) >= count else None

        rows = self.pool.wait(f"{count} ledger records of job {self.id}", probe)
        assert len(rows) == count
        return rows

    def journal(self):
        def probe():
            texts = self.pool.attempt("for f in /run/condor_docker_net/journal/*; do cat $f; echo; done").stdout
            entries = (json.loads(line) for line in texts.splitlines() if line)
            runs = (_flattened(entry) for entry in entries if entry["run"].get("is_admitted", True))
            return next((r for r in runs if (r["job"]["cluster"], r["job"]["proc"]) == (self.cluster, self.proc)), None)

        return self.pool.wait(f"the run of job {self.id}", probe)

    def scratch(self):
        """The directory in which a job that said PAUSE is waiting."""
        search = (
            "for mark in $(find /var/lib/condor/execute -name paused); do cd ${mark%/*}; "
            f"if grep -qx 'ClusterId = {self.cluster}' .job.ad && grep -qx 'ProcId = {self.proc}' .job.ad; "
            "then pwd; fi; done"
        )

        def probe():
            found = self.pool.attempt(search).stdout.strip()
            end = f"grep -q '^005 (0*{self.cluster}[.]0*{self.proc}[.]' {self.folder}/log"
            assert found or self.pool.attempt(end).returncode, f"ended before it paused: {self}"
            return found

        return self.pool.wait(f"job {self.id} to pause", probe)

    def resume(self):
        self.pool.sh(f"rm {self.scratch()}/paused")
