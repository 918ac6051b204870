"""Counts, and if the admin wants polices, what the starter and its URL plugins transfer for a job.

Before the first transfer we move the starter into a v2 cgroup of ours, where eBPF programs count and mark its sockets
and its children's. So it makes no difference whose plugin it runs. The job itself leaves that cgroup as it starts.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from ... import attributes
from ...cgroups import parent, placement
from ...cgroups.layout import STAGING, UNIFIED, cgroups_of
from ...core import Details, Node, Part, Run, sampler, wait_up_to
from ...core.parts import Limiter, Tracer, TrafficPolicy, connection_log, sockets
from ...core.parts.traffic_policy import used_up
from ...errors import BadRequest, Error, Hold, explained
from ...kernel.system import read_small
from ...network import filter_counters, filters, matches, nftables, socket_counters, staging_rules
from ...settings.knobs import Settings
from ...values import DENY_ALL, Policy, Usage
from .starter import Starter

NOT_COUNTED = "staging was not counted"
_DENIED, _QUOTA = "URL denied", "URL quota"  # the topics of our notes
_MAX_REFUSALS = 1000
_PATIENCE_SECONDS = 20  # for a starter that has stalled, before the ledger goes on without it
_POLL_SECONDS, _POLL_SHARE = 0.01, 0.001


class Staged:
    """What the daemon has seen of all runs' staging since it started."""

    def __init__(self, node: Node) -> None:
        self.totals = [0, 0]  # in and out
        self.refusals: dict[str, tuple[BadRequest, Settings]] = {}  # by attempt, with the knobs that were in force


class Staging(Part):
    name = "staging"
    is_lifelong = True

    @dataclass
    class Record:
        attempt: str = ""
        cgroup: str | None = None
        home: str = "/"  # the starter's own cgroup
        socket_map: int | None = None
        traffic: Usage = field(default_factory=Usage)
        rules: list[str] = field(default_factory=list)  # what it has made in the node's table
        tally: dict[str, int] = field(default_factory=dict)  # the counters of all its rules so far
        earlier: dict[str, int] = field(default_factory=dict)  # of those that were flushed or replaced
        is_done: bool = False

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self._pid = run.spec.supervisor.pid
        self._applied: object = None
        self._is_applying = False
        self.lingers = bool(record.socket_map) and not record.is_done
        if self.lingers:
            self._claim()

    def _claim(self) -> None:
        self.node.shared(Tracer).claim([*map(connection_log.key_of_mark, staging_rules.marks(self._pid))], self)

    async def begin(self, attempt: str) -> None:
        """Put the rules in force, and then move the starter. Raises an Error if that cannot be done.

        `attempt` names the job until it is next held. If the policy has stopped its input before, that is a
        BadRequest, since HTCondor 25 would start such a job again and again.
        """
        record, layout = self.record, self.node.layout
        if UNIFIED not in layout.mounts:
            raise Error("that needs cgroup v2 to be mounted")
        record.attempt = attempt
        self._note_refusal()  # of this very run, if the starter is trying again
        refusal, settings = self.node.shared(Staged).refusals.get(attempt, (None, None))
        if refusal and settings == self.node.settings:
            raise refusal
        if not record.cgroup:
            home = cgroups_of(self._pid)[UNIFIED]
            # On v2 HTCondor makes the job's cgroup beside the starter's own, so ours must have the same parent.
            record.home, record.cgroup = (
                str(home),
                str((home.parent if layout.is_v2 else home) / STAGING.format(self._pid)),
            )
            self.run.save()
        cgroup = parent.Parent(layout, PurePosixPath(record.cgroup))

        def make() -> int:
            parent.remove_one(str(cgroup.directory(UNIFIED)))  # an earlier starter may have had this pid
            counters = sockets.count_in(cgroup)
            socket_counters.mark(cgroup.directory(UNIFIED), *staging_rules.marks(self._pid))
            return counters

        with explained(f"cannot move the starter to the cgroup {record.cgroup}"):
            if not record.socket_map:
                record.socket_map = await asyncio.to_thread(make)
                self.run.save()
            await self.enforce()
            self._claim()
            await asyncio.to_thread(placement.put, layout, self._pid, {UNIFIED: record.cgroup})
        self.lingers = True

    def _note_refusal(self) -> None:
        """Remember that the policy has stopped a transfer of input, which has then failed."""
        self.read()
        refusals = self.node.shared(Staged).refusals
        for topic, note in self.run.state.notes.items():
            if topic.startswith((_DENIED, _QUOTA)):
                code = Hold.TRANSFER_REFUSED if topic == _DENIED else Hold.QUOTA_USED
                refusals[self.record.attempt] = BadRequest(note.removeprefix("Network: "), code), self.node.settings
        if len(refusals) > _MAX_REFUSALS:
            del refusals[next(iter(refusals))]

    def _terms(self) -> tuple[Policy, dict[str, float]]:
        """Return what of the run's policy applies to its staging, and the rates by class."""
        policy = self.run.spec.policy
        if not policy.polices_staging:
            return Policy(classes=policy.classes), {}
        limits = [("", rate) for rate in (policy.ceiling, policy.owner_limit, policy.group_limit)]
        limits += (*policy.class_rates.items(), *self.node.shared(Limiter).node_limits().items())
        limits += ((each.traffic_class, each.rate) for each in policy.throttles)
        rates = {name: min(rate for other, rate in limits if other == name and rate) for name, some in limits if some}
        egress = (DENY_ALL,) if self.run.spec.mode == "none" else policy.egress
        return replace(policy, egress=egress, seat=0, lanes=()), rates

    async def enforce(self, *, force: bool = False) -> None:
        """Make the run's rules anew if they would differ, or if the job has since used some of its quotas."""
        record, (policy, rates) = self.record, self._terms()
        is_needed = policy.classes or policy.egress or filters.quotas(policy) or rates
        if not record.socket_map or not (is_needed or record.rules):
            return
        own = self.run.part(TrafficPolicy)
        if self._applied == (terms := (policy, rates)) and not force:
            return
        is_there = self._read_rules()
        own.record.staged = self._spent(policy)
        commands, made = staging_rules.render(self._pid, policy, rates, own.used())
        old = staging_rules.removal(self._pid, record.rules) * is_there
        try:
            self._is_applying = True
            await asyncio.to_thread(nftables.run, (old or staging_rules.frame()) + commands)
        finally:
            self._is_applying = False
        self._applied, record.rules, record.earlier = terms, made, dict(record.tally)
        self.run.save()

    def _spent(self, policy: Policy) -> dict[str, int]:
        gone, tally = used_up(policy, self.record.tally), self.record.tally
        return {
            key: size if key in gone else tally.get(filters.SPENT + key, 0)
            for key, size in filters.quotas(policy).items()
        }

    async def admit(self, description: str) -> None:
        """The input has arrived. The job gets what is left of its quotas, and the site's hook may have changed them."""
        self.read()
        self.run.part(TrafficPolicy).record.staged = self._spent(self._terms()[0])
        if self.lingers:
            await self.enforce()

    def _read_rules(self) -> bool:
        """Read the counters of the run's rules, and return whether it has any."""
        record, ours = self.record, staging_rules.prefix(self._pid)
        try:
            for name in (thing.removeprefix("counter n_") for thing in record.rules if thing.startswith("counter")):
                counts = filter_counters.single(nftables.NFPROTO_INET, staging_rules.TABLE, name)
                for unit, count in zip(("", filter_counters.PACKETS), counts, strict=True):
                    key = name.removeprefix(ours) + unit
                    record.tally[key] = record.earlier.get(key, 0) + count
        except FileNotFoundError:
            return False
        return bool(record.rules)

    def read(self) -> None:
        run, record = self.run, self.record
        if record.socket_map:
            old, totals = record.traffic, self.node.shared(Staged).totals
            record.traffic |= socket_counters.traffic(record.socket_map) or Usage()
            totals[0] += (record.traffic.network_in or 0) - (old.network_in or 0)
            totals[1] += (record.traffic.network_out or 0) - (old.network_out or 0)
        if not record.rules or self._is_applying:
            return
        if not self._read_rules():
            run.add_gap("the node's firewall was flushed: for a moment the policy and classes of staging did not apply")
            run.post("restoring the rules of staging", partial(self.enforce, force=True))
        policy = self._terms()[0]
        if record.tally.get(filters.DENIED) and _DENIED not in run.state.notes:
            where = matches.first_denied(
                nftables.NFPROTO_INET, staging_rules.TABLE, staging_rules.prefix(self._pid), policy
            )
            run.tell(
                _DENIED,
                f"Network: the pool's rules refused a file transfer: {where}",
                **{attributes.FIRST_DENIED: where},
            )
        for suffix, quota in used_up(policy, record.tally).items():
            text = f"Network: file transfers have used the job's {quota}"
            run.tell(_QUOTA + suffix, text, NetworkQuotaExceeded=True, NetworkQuotaUsed=quota)

    def glance(self) -> None:
        if not self.run.state.is_admitted and self.run.spec.policy.polices_staging:
            self.read()  # a refused transfer soon ends the starter, through which we tell the job's owner

    def details(self) -> Details:
        record, policy = self.record, self.run.spec.policy
        totals = record.traffic.network_in or 0, record.traffic.network_out or 0
        denied = record.tally.get(filters.DENIED + filter_counters.PACKETS, 0)
        if not self.lingers | record.is_done or not (self.run.state.is_admitted or any(totals) or denied):
            return {}
        details: Details = {"NetworkStagedDeniedPackets": denied} if denied else {}
        for name, counter, total in zip(attributes.STAGED, (filters.ALL_IN, filters.ALL_OUT), totals, strict=True):
            shares = filter_counters.by_class(record.tally, counter, policy, total)
            details |= {name: total} | {f"{name}_{each}": share for each, share in shares.items()}
        return details

    async def stop(self) -> None:
        if not self.run.state.is_admitted:
            self._note_refusal()
        if self.lingers and not self.run.supervisor_gone.is_set():
            asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, partial(self._give_up, if_unreported=True))
            if filters.quotas(self._terms()[0]):
                sampler.read(self.run)
                await self.enforce(force=True)

    def _give_up(self, *, if_unreported: bool = False) -> None:
        if self.lingers and not (if_unreported and self.run.reported.is_set()):
            self.run.add_gap(f"{attributes.STAGED[1]} lacks any later output: the starter stalled at the job's end")
            self._finish()

    def _finish(self) -> None:
        self.record.is_done, self.lingers, self.run.is_staging_out = True, False, False
        self.run.save()

    def _is_sending(self) -> bool:
        """Return whether output is under way, or waits its turn. The starter then has a child, or does not answer."""
        members = read_small(f"{self.node.layout.mounts[UNIFIED]}{self.record.cgroup}/cgroup.procs") or ""
        return len(members.split()) > 1 or self.run.part(Starter).is_deaf

    async def linger(self) -> None:
        """Follow the output. No hook runs after it, so the starter must have each new figure before its last update."""
        run, sent = self.run, (self.record.traffic, len(self.run.state.notes))
        began = moved = time.monotonic()
        while self.lingers:
            pause = max(_POLL_SECONDS, _POLL_SHARE * (time.monotonic() - began))
            is_gone = await wait_up_to(pause, run.supervisor_gone)
            self.read()
            if time.time() - (run.state.sampled or 0) >= run.node.settings.update_interval / 3:
                sampler.after_end(run)
            if is_gone:
                self._finish()
            elif sent != (sent := (self.record.traffic, len(run.state.notes))):
                run.is_staging_out, moved = True, time.monotonic()
                run.part(Starter).publish_soon()
            elif time.monotonic() - moved > _PATIENCE_SECONDS and not self._is_sending():
                self._give_up()  # it may be waiting for its access point, for hours

    async def release(self) -> None:
        record = self.record
        self.node.shared(Tracer).release(self)
        if self._read_rules():
            await asyncio.to_thread(nftables.run, staging_rules.removal(self._pid, record.rules))
        record.rules = []
        if record.cgroup and not self.run.spec.is_pid_reused:
            mount = self.node.layout.mounts[UNIFIED]
            await asyncio.to_thread(_dissolve, Path(f"{mount}{record.cgroup}"), Path(f"{mount}{record.home}"))


def _dissolve(cgroup: Path, home: Path) -> None:
    """Remove a cgroup. What the starter has left running goes back to where it would have been without us."""
    for pid in (read_small(f"{cgroup}/cgroup.procs") or "").split():
        with contextlib.suppress(OSError):
            (home / "cgroup.procs").write_text(pid)
    if failure := parent.remove_one(str(cgroup)):
        raise Error(f"cannot remove the cgroup {failure}")
