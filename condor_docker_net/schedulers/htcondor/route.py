"""Decides which way a running job's totals take to its ad: through the collector, or through the starter.

They must not take both at once. What is chirped to the starter reaches the queue many minutes later, and would then
overwrite the newer figures that the access point has put there.
"""

import time

from ...core import Node
from .pool_ads import AccessPoint

QUICK_SECONDS = 30  # where HTCondor's own updates take no longer, we leave the totals to them
PATIENCE_SECONDS = 300  # an outage that is shorter changes no job's route
_MARGIN_SECONDS = 60
_STARTER_SECONDS = 300  # HTCondor's default


class Route:
    def __init__(self, node: Node) -> None:
        self.access_points: dict[str, AccessPoint] = {}  # by the schedd's name
        self._node = node
        self._began = time.time()
        self._confirmed: dict[str, float] = {}

    def hear(self, schedd: str, access_point: AccessPoint, now: float) -> None:
        self.access_points[schedd] = access_point
        if access_point.follows:
            self._confirmed[schedd] = now

    def lag(self, schedd: str) -> float:
        """Return the seconds that a chirped value may take to reach the queue."""
        config, known = self._node.config, self.access_points.get(schedd)
        return (config.starter_interval or _STARTER_SECONDS) + (
            (known and known.shadow_seconds) or config.shadow_interval
        )

    def is_collector(self, schedd: str, started: float, now: float) -> bool:
        """Return whether a run's totals go through the collector. A new run, or a new daemon, tries that first."""
        if (lag := self.lag(schedd)) <= QUICK_SECONDS:
            return False
        is_on_trial = now - max(started, self._began) < min(lag / 4, PATIENCE_SECONDS)
        return is_on_trial or now - self._confirmed.get(schedd, 0) < PATIENCE_SECONDS

    def has_arrived(self, schedd: str, chirped: float, now: float) -> bool:
        """Return whether what was chirped at that time is in the queue by now."""
        return now - chirped > self.lag(schedd) + _MARGIN_SECONDS
