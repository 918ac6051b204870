"""What the daemon does unasked, to keep the node in order. Each job here is a supervised task of its own."""

import asyncio
import contextlib
import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .. import attributes, paths
from ..accounting import exports
from ..accounting.ledger import Ledger
from ..core import Core, NodeNetwork, Work, health, wait_up_to
from ..core.parts import DeviceHealth, DutyBook, Limiter, Link, Steering, Tracer, TrafficPolicy, devices, hooks, limiter
from ..errors import Error
from ..kernel.syscalls import libc
from ..logs import log
from ..network import firewall, netlink, nftables, uplink
from ..settings.policy import has_node_limit
from . import docker_clients, metrics

_TICK = 2  # seconds
_SLOW_SECONDS = 30
_SETTLE_SECONDS = 0.5
_EXPORT_SECONDS = 60  # without news; to find a folder that has come back, or a file that was deleted


def start(core: Core) -> None:
    node, keep, network = core.node, core.node.tasks.keep, core.node.shared(NodeNetwork)
    orphans = node.shared(DutyBook).keys() - core.by_id.keys() - node.journal.unreadable.keys()

    async def rules_changed() -> None:
        network.firewall.doubt()
        await _mend_rules(core)

    network.firewall.doubt()  # of what happened before we listened
    keep("following the firewall", partial(_react, firewall.NOTICES, rules_changed, bool))
    keep("following the routes", partial(_react, uplink.NOTICES, network.survey, uplink.concerns_node))
    # Sysctls and legacy iptables send no notices.
    keep("checking the firewall", partial(_mend_rules, core), lambda: _TICK if node.problems else _SLOW_SECONDS)
    keep("probing the way in", network.look_for_better_way, _TICK)
    keep("retrying the configuration", partial(_retry_configuration, core), _TICK)
    keep("sweeping", partial(_sweep, core), _SLOW_SECONDS)
    keep("returning free memory", _return_memory, _SLOW_SECONDS)
    keep("checking the devices", partial(_check_devices, core), 0)
    keep("cleaning up after a reboot", partial(_settle_duties, core, orphans), _SLOW_SECONDS / 3)
    keep("writing the ledger", core.recorder.keep_writing)
    keep("exporting the ledger", partial(_export, core), 0)
    keep("limiting rates", partial(_limit, core))
    keep("logging connections", node.shared(Tracer).trace, _TICK)
    keep("steering jobs' ports", node.shared(Steering).keep_current, 0)
    keep("following Docker's events", partial(docker_clients.watch_uncounted_use, core), _TICK)
    keep("writing the metrics", partial(metrics.keep_current, core))


async def _react(source: tuple[int, int], action: Work, matters: Callable[[bytes], bool]) -> None:
    """Act on the kernel's notices of change, once for each burst."""
    with netlink.subscribe(*source) as notices:
        while True:
            with contextlib.suppress(OSError):  # notices were lost, which is notice enough
                if not matters(await asyncio.get_running_loop().sock_recv(notices, 1 << 16)):
                    await asyncio.sleep(0)
                    continue
            await asyncio.sleep(_SETTLE_SECONDS)
            with contextlib.suppress(OSError):
                while notices.recv(1):
                    pass
            await action()


async def _mend_rules(core: Core) -> None:
    """Put back the node's rules, and have each run whose table was flushed put that back."""
    await core.node.shared(NodeNetwork).ensure_firewall()
    present = await asyncio.to_thread(nftables.tables)
    for policy in core.parts(TrafficPolicy):
        if policy.record.table and policy.record.table not in present and not policy.run.mailbox.is_busy:
            policy.run.post("restoring a job's policy", policy.run.part(Link).restore_policy)


async def _limit(core: Core) -> None:
    """Keep the shares current, and put running jobs under a limit for the node that is new in the knobs."""
    settings = None
    while True:
        if settings is not core.node.settings and has_node_limit(settings := core.node.settings):
            for run in (run for run in core.running() if run.spec.has_link):
                run.post("limiting a job", run.part(TrafficPolicy).change)
        await core.node.shared(Limiter).tick()
        await asyncio.sleep(limiter.TICK_SECONDS)


async def _retry_configuration(core: Core) -> None:
    """Read a faulty configuration again, less and less often. A file may only have been missing for a moment."""
    pause = _TICK
    while "configuration" in core.node.problems:
        await asyncio.sleep(pause)
        await health.reload(core)
        pause = min(2 * pause, _SLOW_SECONDS)


async def _sweep(core: Core) -> None:
    """Remove what belongs to no run, unless it could belong to one whose journal entry cannot be read."""
    journal = core.node.journal
    journal.unreadable = {run_id: why for run_id, why in journal.unreadable.items() if journal.path(run_id).exists()}
    for remove in [each for kind in core.kinds if not journal.unreadable for each in kind.leftovers(core)]:
        try:
            await asyncio.to_thread(remove)
        except (Error, OSError) as error:
            log.warning("%s", error)


async def _return_memory() -> None:
    """A run and its parts refer to each other, and Python would let hundreds of ended runs pile up before it looked."""
    gc.collect()
    await asyncio.to_thread(libc, "malloc_trim", 0)


async def _check_devices(core: Core) -> None:
    """After a pause, or as soon as a device has failed, tell the scheduler which devices are offline."""
    node, devices = core.node, core.node.shared(DeviceHealth)
    if not await wait_up_to(2 * node.settings.update_interval, devices.changed):
        await devices.ask_plugins()
    devices.changed.clear()
    offline = devices.offline()
    texts = [f"{name} {device} is offline: {why}" for name, ids in offline.items() for device, why in ids.items()]
    node.warnings.set("devices", "; ".join(texts[:8]))
    await asyncio.to_thread(core.scheduler.withdraw, offline)


async def _settle_duties(core: Core, run_ids: set[str]) -> None:
    """Run the finish hooks and release the devices of runs that a reboot took from the journal."""
    book, ledger = core.node.shared(DutyBook), Ledger(core.node.settings.ledger)
    for duties in [book[run_id] for run_id in sorted(run_ids & book.keys())]:
        totals = {}
        with contextlib.suppress(Error):  # the hooks then go without totals
            for record in await asyncio.to_thread(ledger.during, duties.started, duties.started):
                if record.run_id == duties.run_id:
                    totals = attributes.of_run(replace(record, ended=None))  # "running": it lacks the last bytes
        try:
            await hooks.finish(duties, totals)
            await devices.give_back(duties)
            await book.close(duties.run_id)
        except (Error, OSError) as error:  # dockerd starts after us
            log.warning("%s", error)


async def _export(core: Core) -> None:
    """Pass new records on to the shared folder, and return when there may be more."""
    await asyncio.sleep(1)  # so that the recorder can make the ledger, and that records go in batches
    node, settings, written = core.node, core.node.settings, core.recorder.written

    def export() -> None:
        # The default folder is there only on a host that is also an access point.
        if settings.ledger.exists() and (settings.export_dir != paths.LOCAL_EXPORTS or settings.export_dir.exists()):
            exports.export(Ledger(settings.ledger), settings.export_dir)

    try:
        if node.config.site:
            await asyncio.to_thread(export)
    except (Error, OSError) as error:
        failure = f"{error}; the records are safe in the ledger, and follow when that is mended"
        node.warnings.set("export", None if "ledger" in node.warnings else failure)
        await asyncio.sleep(_TICK)
        return
    node.warnings.set("export", None)
    for _ in range(_EXPORT_SECONDS):
        if core.recorder.written == written and node.settings is settings:
            await asyncio.sleep(1)
