"""The daemon's task that sends the node's ad to the collector, and reads the access points' answers."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ... import attributes
from ...accounting.ledger import Ledger
from ...accounting.offers import Offer, Offerer
from ...core import Core, NodeNetwork, Run, sampler
from ...core.parts import Limiter
from ...errors import Error
from ...logs import log
from ...network import uplink
from ...settings import knobs
from . import collector, pool_ads
from .orders import Orders
from .route import Route
from .staging import Staged
from .starter import Starter

_AFTER_SAMPLES_SECONDS = 0.5
_WARNING_SECONDS = 60
_QUERY_SECONDS = 15  # at most, so that a throttle arrives in time; no period is longer


class Advertiser:
    def __init__(self, core: Core) -> None:
        self._core, self._route = core, core.node.shared(Route)
        self._offerers: dict[str, Offerer] = {}
        self._orders = core.node.shared(Orders)
        self._has_backlog = self._is_heard = False
        self._other: tuple[float, list[int]] | None = None  # when the uplink was last read, and what was no job's
        self._complaints: dict[str, str] = {}

    async def keep_current(self) -> None:
        """Send an ad just after each round of samples. A failure is only logged: totals then take the other route."""
        node = self._core.node
        for number in itertools.count():
            period = pool_ads.period(node.settings.update_interval)
            if machine := node.config.effective.get("FULL_HOSTNAME"):
                is_followed = any(each.follows for each in self._route.access_points.values())
                if not number % (_QUERY_SECONDS // period) or self._has_backlog or not is_followed:
                    await self._try(self._listen, machine)
                self._orders.carry_out(self._core)
                await self._try(self._speak, machine, period)
            await asyncio.sleep(period - (time.monotonic() - _AFTER_SAMPLES_SECONDS) % period)

    async def _try(self, step: Callable[..., Awaitable[None]], *arguments: object) -> None:
        complaint = ""
        try:
            await step(*arguments)
        except Error as error:
            complaint = str(error)
        if complaint != (old := self._complaints.get(step.__name__, "")):
            log.warning("%s", complaint or f"no longer: {old}")
        self._complaints[step.__name__] = complaint

    async def _listen(self, machine: str) -> None:
        names = pool_ads.access_point_names(machine)
        for ad in await asyncio.to_thread(collector.query_few, pool_ads.ACCESS_POINT, pool_ads.FRESH, names):
            said = pool_ads.access_point(ad, machine)  # which may rest on an old ad of ours
            self._route.hear(str(ad["Name"]), replace(said, follows=said.follows and self._is_heard), time.time())
            try:
                self._orders.hear(str(ad["Name"]), *pool_ads.orders(ad, machine))
            except ValueError as error:
                complaint = f"the ad of {str(ad['Name'])[:100]!a} cannot be read: {error}"
                self._core.node.warnings.set_for(_WARNING_SECONDS, "orders", complaint)

    async def _speak(self, machine: str, period: float) -> None:
        offers = await asyncio.to_thread(self._offers)
        self._has_backlog = any(offer.newest for offer in offers.values())
        figures = {"Period": period, **await self._other_rates(), "Sent": time.time()}
        rows = [_row(run) for run in self._core.listed() if run.state.sampled]
        node = self._core.node
        limits = pool_ads.of_limits(node.shared(Limiter).wanted(), node.settings.class_networks)
        limits |= pool_ads.of_policy(knobs.fingerprint(node.settings))
        self._is_heard = False
        await asyncio.to_thread(lambda: collector.advertise(pool_ads.of_node(machine, rows, offers, figures) | limits))
        self._is_heard = True

    def _offers(self) -> dict[str, Offer]:
        ledger, offers = Ledger(self._core.node.settings.ledger), {}
        with contextlib.suppress(Error):  # the recorder warns of the ledger, and the running jobs need not wait
            for schedd, access_point in list(self._route.access_points.items()):
                offerer = self._offerers.setdefault(schedd, Offerer(schedd + "#"))
                if offer := offerer.offer(ledger, access_point.bookmark):
                    offers[schedd] = offer
        return offers

    async def _other_rates(self) -> dict[str, float | None]:
        """Return the rates on the uplink that the jobs' traffic does not explain."""
        core = self._core
        for run in core.listed():
            if time.time() - (run.state.sampled or 0) > 2 * _AFTER_SAMPLES_SECONDS:  # a young job has its own pace
                sampler.read(run)
                await asyncio.sleep(0)
        usages, now = [vars(run.state.usage) for run in core.running()], time.monotonic()
        jobs = [core.ended[way] + sum(usage[way] or 0 for usage in usages) for way in ("network_in", "network_out")]
        jobs = [own + staged for own, staged in zip(jobs, core.node.shared(Staged).totals, strict=True)]
        counts, before = uplink.traffic(core.node.shared(NodeNetwork).uplink), self._other
        self._other = (now, [total - ours for total, ours in zip(counts, jobs, strict=True)]) if counts else None
        if not before or not self._other:
            return {}
        rates = (
            round(max(new - old, 0) / (now - before[0])) for new, old in zip(self._other[1], before[1], strict=True)
        )
        return dict(zip(("OtherInRate", "OtherOutRate"), rates, strict=True))


def _row(run: Run) -> pool_ads.Row:
    record, state, starter = run.record(), run.state, run.part(Starter)
    figures = attributes.of_run(record)
    names = (*attributes.LIVE_TOTALS, "NetworkMode", "NetworkAddress", "NetworkBandwidth", "DockerNetRun")
    return {
        "DockerNetJob": str(record.job),
        **attributes.of_job(record.job),
        **{name: value for name, value in figures.items() if name in names or name.startswith(attributes.RATED)},
        **attributes.of_sample(state.rates, state.sampled),
        **state.class_rates,
        attributes.RUN_START: starter.record.start_date,
        pool_ads.EDITABLE: starter.is_editable() or None,
    }
