"""The access point's side of the route through the collector: it hears the nodes, and answers with an ad of its own."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .. import attributes
from ..accounting.accounts import Accounts
from ..accounting.offers import Bookmark, Offer
from ..errors import Error
from ..logs import log
from ..schedulers.htcondor import collector, pool_ads
from ..schedulers.htcondor.collector import Ad
from ..schedulers.htcondor.courier import Courier
from ..schedulers.htcondor.pool_ads import Row
from . import node_records, orders, throttle_desk
from .job_ads import Editor

_IDENTITIES_SECONDS = 300
_MAX_PAUSE_SECONDS = 15
_IDENTITY = "AuthenticatedIdentity"


@dataclass(frozen=True)
class Terms:
    schedd: str
    period: float  # of the nodes' ads
    edit_rate: int
    shadow_seconds: int


@dataclass(frozen=True)
class _Heard:
    ad: Ad
    rows: list[Row]
    offer: Offer | None
    wanted: dict[str, tuple[float, float]]


class Exchange:
    def __init__(
        self, terms: Terms, courier: Courier, ledger: Accounts, since: Callable[[], float], desk: throttle_desk.Desk
    ) -> None:
        self.warnings: dict[str, str] = {}  # by step: what keeps it from working
        self._terms, self._courier, self._ledger, self._since = terms, courier, ledger, since
        self._editor = Editor(courier, ledger, terms.edit_rate)
        self._nodes: dict[str, _Heard] = {}  # by machine, in lower case
        self._desk, self._orders = desk, orders.Orders(courier, terms.schedd, desk.path)
        self._own: Ad = {}  # our ad, as last sent
        self._own_identity: object = None
        self._identities: dict[str, object] = {}  # of each machine's startd
        self._done: dict[str, float] = {}  # when each of the slow steps was last begun

    def keep_current(self) -> None:
        while True:
            began = time.monotonic()
            self.round()
            took = time.monotonic() - began
            # A large pool gets fewer and fuller rounds, as each costs the schedd a pass over its queue.
            self._desk.has_news.wait(max(min(max(self._terms.period / 3, 2, 20 * took), _MAX_PAUSE_SECONDS) - took, 1))

    def round(self) -> None:
        """Do each step once. A step that fails is named in `warnings`, and the others go on."""
        with self._step("hearing the nodes"):
            self._hear()
        with self._step("taking the nodes' records"):
            offers = {machine: node.offer for machine, node in self._nodes.items() if node.offer}
            node_records.take(offers, self._terms.schedd, self._ledger, self._courier, self._since())
        if self._terms.edit_rate:
            with self._step("editing"):
                self._edit()
        if self._desk.has_news.is_set() or self._is_due("orders", self._terms.period / (1 + 2 * bool(self._orders.ad))):
            self._desk.has_news.clear()
            with self._step("giving orders"):
                self._orders.give({machine: node.wanted for machine, node in self._nodes.items()})
        with self._step("advertising"):
            self._advertise()

    def serve_desk(self) -> None:
        while True:
            with self._step("taking throttles"):
                self._desk.serve(self._orders.check)
            time.sleep(_MAX_PAUSE_SECONDS)

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = str(error) if isinstance(error, Error) else f"{name} failed: {error!r}"
            if text != self.warnings.get(name):
                log.warning("%s", text, exc_info=not isinstance(error, Error))
            self.warnings[name] = text
        else:
            if old := self.warnings.pop(name, None):
                log.warning("no longer: %s", old)

    def _is_due(self, name: str, seconds: float) -> bool:
        if is_due := time.monotonic() - self._done.get(name, -math.inf) >= seconds:
            self._done[name] = time.monotonic()
        return is_due

    def _hear(self) -> None:
        schedd, before, self._nodes = self._terms.schedd, self._nodes, {}
        names = [
            "Name",
            "Sent",
            "Jobs",
            "Wanted",
            "Classes",
            pool_ads.offer_name(schedd),
            _IDENTITY,
            "AuthenticationMethod",
        ]
        ads = {str(ad["Name"]).lower(): ad for ad in self._courier.ask("ads", pool_ads.NODE, pool_ads.FRESH, names)}
        has_strangers = not all(map(self._is_trusted, ads.values()))
        if self._is_due("identities", 0 if has_strangers else _IDENTITIES_SECONDS):
            self._learn_identities()
        complaints = []
        for machine, ad in ads.items():
            try:
                if not self._is_trusted(ad):
                    raise ValueError(f"{ad.get(_IDENTITY)} sent it, which is not the identity of that node's startd")
                known = before.get(machine)
                self._nodes[machine] = known if known and known.ad == ad else self._read(ad)
            except ValueError as error:
                complaints.append(f"the ad of {machine[:100]!a} is ignored: {error}")
        self._orders.node_ads = {machine: node.ad for machine, node in self._nodes.items()}
        if complaints:
            raise Error("; ".join(complaints[:3]))

    def _read(self, ad: Ad) -> _Heard:
        schedd, machine = self._terms.schedd, str(ad["Name"]).lower()
        own = (row for row in pool_ads.rows(ad) if collector.host_of(row["Slot"]) == machine)
        rows = (row for row in own if row.get(pool_ads.EDITABLE) and attributes.RUN_START in row)
        ours = [row for row in rows if pool_ads.schedd_of(row["GlobalJobId"]) == schedd]
        return _Heard(ad, ours, pool_ads.offer(ad, schedd), pool_ads.wanted(ad))

    def _is_trusted(self, ad: Ad) -> bool:
        """Return whether an ad comes from the node that it names, as far as the pool's identities can tell.

        Whoever has our own identity, or is a daemon on the collector's host, could do all that we do anyway.
        """
        machine, identity = str(ad["Name"]).lower(), ad.get(_IDENTITY, "")
        return identity in (self._own_identity, self._identities.get(machine)) or ad.get("AuthenticationMethod") == "FS"

    def _learn_identities(self) -> None:
        slots = self._courier.ask("ads", collector.MACHINE, collector.ONE_SLOT, ["Machine", _IDENTITY])
        self._identities |= {str(slot.get("Machine")).lower(): slot.get(_IDENTITY, "") for slot in slots}
        us = f"Name == {collector.literal(self._terms.schedd)}"
        for ad in self._courier.ask("ads", pool_ads.ACCESS_POINT, us, ["Name", _IDENTITY]):
            self._own_identity = ad.get(_IDENTITY, "")

    def _edit(self) -> None:
        if has_failed := "editing" in self.warnings:
            self._editor.forget()
        if self._is_due("survey", 4 * self._terms.period) or has_failed:
            self._editor.queued = self._courier.ask("survey")
        self._editor.earn(time.monotonic())
        if self._is_due("settling", self._editor.queued / 1000):  # it is another pass over the queue
            self._editor.settle()
        self._editor.follow([row for node in self._nodes.values() for row in node.rows])

    def _advertise(self) -> None:
        terms, marks = self._terms, node_records.bookmarks(self._ledger)
        edits = bool(terms.edit_rate) and "editing" not in self.warnings
        heard = {machine: marks.get(machine, Bookmark()) for machine in self._nodes}
        ad = pool_ads.of_access_point(terms.schedd, heard, edits, terms.shadow_seconds) | self._orders.ad
        if self._is_due("advertising", 2 * terms.period) or ad != self._own:
            self._own = {}
            self._courier.ask("advertise", ad)
            self._own = ad
