"""What `doctor` checks of the route through the collector, without which totals take HTCondor's slow one."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ..access_point import service
from ..errors import Error
from ..schedulers.htcondor import collector, pool_ads
from ..settings.config import Config

_COST = "meanwhile condor_q is only as fresh as HTCondor's own updates"
_SILENCE = (
    "needs this release, set up and running, and the collector's ALLOW_DAEMON and COLLECTOR_REQUIREMENTS "
    "must admit its ads"
)
_SETTLED = "time() - DaemonStartTime > 60"  # a host that has just started has had no time to advertise


def warnings(config: Config, is_access_point: bool) -> Iterator[str]:
    try:
        if os.geteuid() == 0:
            collector.check_permission()
        if is_access_point:
            with suppress(FileNotFoundError):
                yield from (f"{text}; {_COST}" for text in service.warnings_file(config).read_text().splitlines())
        yield from _access_points()
        yield from _nodes(None if is_access_point else config.effective.get("FULL_HOSTNAME", ""))
    except Error as error:
        yield f"{error}; {_COST}"


def _access_points() -> Iterator[str]:
    heard = {ad["Name"]: ad for ad in collector.query(pool_ads.ACCESS_POINT, pool_ads.FRESH, ["Name", "Edits"])}
    if missing := {ad["Name"] for ad in collector.query(collector.SCHEDULER, _SETTLED, ["Name"])} - heard.keys():
        yield f"the collector has no ad of ours from the access point {_some(missing)}; it {_SILENCE}; {_COST}"
    if idle := {name for name, ad in heard.items() if ad.get("Edits") is not True}:
        causes = "DOCKER_NET_EDIT_RATE is 0 there, or its schedd's ALLOW_WRITE or QUEUE_SUPER_USERS lacks root"
        yield f"the access point {_some(idle)} edits no job ads: {causes}; {_COST}"


def _nodes(only: str | None) -> Iterator[str]:
    heard = {ad["Name"] for ad in collector.query(pool_ads.NODE, pool_ads.FRESH, ["Name"])}
    ours = f"{collector.ONE_SLOT} && isBoolean(DockerNetHealthy) && {_SETTLED}"
    missing = {ad["Machine"] for ad in collector.query(collector.MACHINE, ours, ["Machine"])} - heard
    if missing := missing if only is None else missing & {only}:
        yield f"the collector has no ad of ours from the node {_some(missing)}; it {_SILENCE}; {_COST}"


def _some(names: set[str]) -> str:
    return ascii(min(names))[1:-1] + f" (and {len(names) - 1} more)" * (len(names) > 1)
