"""Collects the data for `top`: the running jobs of the node or the pool, and their recent rates."""

import json
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..errors import Error
from ..kernel.system import run_program
from ..wire import client

HISTORY = 40
_FIGURES = (
    *("NetworkIn", "NetworkOut", "NetworkInRate", "NetworkOutRate"),
    *("BlkioReadBytes", "BlkioWriteBytes", "MemoryPeakBytes", "DockerNetSampleTime"),
)
ORDERS = {
    "rate": ("NetworkInRate", "NetworkOutRate"),
    "in": ("NetworkInRate",),
    "out": ("NetworkOutRate",),
    "total": ("NetworkIn", "NetworkOut"),
    "disk": ("BlkioReadRate", "BlkioWriteRate"),
    "memory": ("MemoryPeakBytes",),
}


@dataclass
class Row:
    ad: dict[str, Any] = field(default_factory=dict)
    history: dict[str, deque[float | None]] = field(
        default_factory=lambda: {way: deque(maxlen=HISTORY) for way in ("In", "Out")}
    )

    @property
    def job(self) -> str:
        return str(self.ad["DockerNetJob"])

    def figure(self, name: str) -> float | None:
        value = self.ad.get(name)
        return value if isinstance(value, int | float) else None

    def update(self, ad: dict[str, Any]) -> None:
        """Take a new ad, add its network rates to the history, and compute disk rates from the previous ad."""
        old, self.ad = Row(self.ad), ad
        elapsed = (self.figure("DockerNetSampleTime") or 0) - (old.figure("DockerNetSampleTime") or float("inf"))
        for way in ("Read", "Write"):
            now, before = self.figure(f"Blkio{way}Bytes"), old.figure(f"Blkio{way}Bytes")
            is_new = elapsed > 0 and now is not None and before is not None
            rate = round(max((now or 0) - (before or 0), 0) / elapsed) if is_new else old.figure(f"Blkio{way}Rate")
            ad[f"Blkio{way}Rate"] = rate
        for way, history in self.history.items():
            history.append(self.figure(f"Network{way}Rate"))


class Watcher:
    def __init__(self, pool: str | None) -> None:
        """`pool` is a collector, or empty for the usual one; None watches this node."""
        self.pool = pool
        self.notes: list[str] = []
        self._rows: dict[tuple[str, str], Row] = {}

    def look(self) -> None:
        if self.pool is None:
            report = json.loads(client.command("status", remedy="run condor_docker_net doctor, or try --pool").text)
            ads = [{"DockerNetJob": f"{job['ClusterId']}.{job['ProcId']}"} | job for job in report["jobs"]]
            self.take(ads, [*report["problems"], *report["warnings"]])
        else:
            self.take(_slot_ads(self.pool), [])

    def take(self, ads: list[dict[str, Any]], notes: list[str]) -> None:
        before, self._rows, self.notes = self._rows, {}, notes
        for ad in ads:
            key = ad["Slot"], ad["DockerNetJob"]
            self._rows[key] = before.get(key) or Row()
            self._rows[key].update(ad)

    def rows(self, order: str) -> list[Row]:
        def weights(row: Row) -> list[float]:
            return [sum(row.figure(name) or 0 for name in ORDERS[key]) for key in (order, "total")]

        return sorted(self._rows.values(), key=weights, reverse=True)


def _slot_ads(collector: str) -> list[dict[str, Any]]:
    """Fetch the ads of the slots that run a job, through condor_status, which knows how the site authenticates."""
    names = ",".join(("Name", "DockerNetJob", "RemoteOwner", "GlobalJobId", *_FIGURES))
    where = ["-pool", collector] if collector else []
    try:
        text = run_program(
            "condor_status", *where, "-constraint", "isString(DockerNetJob)", "-attributes", names, "-json"
        )
        slots = json.loads(text.strip() or "[]", strict=False)
    except (Error, ValueError) as error:
        raise Error(f"cannot read the slot ads: {error}") from None
    return [
        {
            "DockerNetJob": slot["DockerNetJob"],
            "GlobalJobId": slot.get("GlobalJobId"),
            "Owner": str(slot.get("RemoteOwner", "")).partition("@")[0],
            "Slot": slot["Name"],
        }
        | {name: slot.get(name) for name in _FIGURES}
        for slot in slots
    ]
