"""The two kinds of ad through which nodes and access points talk, and how to read them without trusting them.

A node's ad has its running jobs, and the records that it offers to each access point. An access point's ad has a
bookmark for each node that it hears.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cattrs import BaseValidationError
from cattrs.preconf.json import make_converter

from ... import __version__, attributes
from ...accounting import packing
from ...accounting.offers import Bookmark, Offer
from .collector import Ad
from .throttles import Common, NodeOrders

NODE, ACCESS_POINT = "DockerNetNode", "DockerNetAccessPoint"
VERSION = 1
KNOWN = f"DockerNetFormat == {VERSION}"
FRESH = f"{KNOWN} && time() - LastHeardFrom < 150"  # by the collector's clock
EDITABLE = "Editable"  # marks a job whose live totals the access point is to put into its ad
POLICY = "Policy"
NODE_NAMES = ("Name", "LastHeardFrom", "Sent", "Period", "Jobs", "OtherInRate", "OtherOutRate")
_NODE_LIFETIME = 2 * 3600  # seconds for which `top` still shows a silent node
_TEXTS = frozenset(("DockerNetJob", "GlobalJobId", "Owner", "AcctGroup", "Slot", "NetworkMode", "NetworkAddress"))
_NEEDED = frozenset(("DockerNetJob", "GlobalJobId", "Slot", "ClusterId", "ProcId", "DockerNetRun"))
_WHOLE = frozenset(("ClusterId", "ProcId", "DockerNetRun", attributes.RUN_START, *attributes.EDITED))
_MAX_NUMBER = 1 << 62
CONVERTER = make_converter()

Row = dict[str, Any]  # a running job, under the names of `top --json`


@dataclass(frozen=True)
class AccessPoint:
    """What an access point says to one node."""

    bookmark: Bookmark
    follows: bool  # it hears the node, and can edit its jobs' ads
    shadow_seconds: int  # its SHADOW_QUEUE_UPDATE_INTERVAL


def period(update_interval: float) -> float:
    """Return the seconds between two ads of a node."""
    return min(max(update_interval, 3), 15)


def schedd_of(global_id: str) -> str:
    return global_id.rsplit("#", 2)[0]


def _attribute(prefix: str, name: str) -> str:
    return prefix + hashlib.sha256(name.lower().encode(errors="replace")).hexdigest()[:16]


def offer_name(schedd: str) -> str:
    return _attribute("Records_", schedd)


def bookmark_name(machine: str) -> str:
    return _attribute("Taken_", machine)


def _orders_name(machine: str) -> str:
    return _attribute("Orders_", machine)


def _packed(value: object) -> str:
    return base64.b64encode(packing.pack(value)).decode()


def _unpacked(text: object) -> Any:
    return packing.unpack(base64.b64decode(str(text)))


def _common(kind: str, name: str) -> Ad:
    return {"MyType": kind, "Name": name, "DockerNetFormat": VERSION, "DockerNetVersion": __version__}


def of_node(machine: str, rows: list[Row], offers: Mapping[str, Offer], figures: Mapping[str, float | None]) -> Ad:
    """`offers` are by the schedd's name. `figures` has those of NODE_NAMES that the node itself works out."""
    jobs = [{name: value for name, value in row.items() if value is not None} for row in rows]
    records = {offer_name(schedd): _packed(offer.encode()) for schedd, offer in offers.items()}
    lifetime = {"Machine": machine, "ClassAdLifetime": _NODE_LIFETIME}
    return {**_common(NODE, machine), **lifetime, **figures, "Jobs": _packed(jobs), **records}


def of_limits(wanted: Mapping[str, list[float]], classes: Iterable[str]) -> Ad:
    """Return what a node adds to its ad for throttles: the demand under each total, and the classes that it has."""
    return {"Wanted": _packed(wanted), "Classes": " ".join(classes)}


def of_policy(fingerprint: Mapping[str, str]) -> Ad:
    return {POLICY: " ".join(f"{knob}={digest}" for knob, digest in fingerprint.items())}


def policy(ad: Ad) -> dict[str, str]:
    """Return a node's hash for each knob of the policy that it sets."""
    return dict(re.findall(r"(\w+)=(\w+)", str(ad.get(POLICY))))


def wanted(ad: Ad) -> dict[str, tuple[float, float]]:
    """Return a node's demand under each total throttle. Raises a ValueError if that cannot be read."""
    found: dict[str, tuple[float, float]] = _structured(ad.get("Wanted"), dict[str, tuple[float, float]]) or {}
    return {name: rates for name, rates in found.items() if all(0 <= rate < _MAX_NUMBER for rate in rates)}


def _structured(text: object, kind: Any) -> Any:
    try:
        return None if text is None else CONVERTER.structure(_unpacked(text), kind)
    except (BaseValidationError, TypeError, AttributeError) as error:
        raise ValueError(f"its throttles are malformed ({error})") from None


def of_orders(common: Common, by_machine: Mapping[str, NodeOrders]) -> Ad:
    """Return what an access point adds to its ad for throttles and edited requests; nothing if there are none."""
    parts = {_orders_name(machine): orders for machine, orders in by_machine.items()}
    return {
        name: _packed(CONVERTER.unstructure(part))
        for name, part in [*parts.items(), *[("Throttles", common)] * bool(common.rules)]
    }


def orders(ad: Ad, machine: str) -> tuple[Common, NodeOrders]:
    """Return what an access point orders a node. Raises a ValueError if that cannot be read."""
    common, own = _structured(ad.get("Throttles"), Common), _structured(ad.get(_orders_name(machine)), NodeOrders)
    return common or Common(), own or NodeOrders()


def rows(ad: Ad) -> list[Row]:
    """Return the jobs that a node says it runs. Raises a ValueError if they cannot be read."""
    found = _unpacked(ad.get("Jobs"))
    if not isinstance(found, list) or not all(isinstance(row, dict) for row in found):
        raise ValueError("it has no list of jobs")
    checked = ({name: value for name, value in row.items() if _is_valid(name, value)} for row in found)
    return [row for row in checked if row.keys() >= _NEEDED]


def _is_valid(name: str, value: Any) -> bool:
    if name in _TEXTS:
        return type(value) is str
    return type(value) in ((int,) if name in _WHOLE else (int, float, bool)) and 0 <= value < _MAX_NUMBER


def offer(ad: Ad, schedd: str) -> Offer | None:
    """Return what a node offers to an access point. Raises a ValueError if that cannot be read."""
    return Offer.decode(_unpacked(text)) if (text := ad.get(offer_name(schedd))) else None


def of_access_point(schedd: str, bookmarks: Mapping[str, Bookmark], edits: bool, shadow_seconds: int) -> Ad:
    marks = {bookmark_name(machine): str(bookmark) for machine, bookmark in bookmarks.items()}
    return _common(ACCESS_POINT, schedd) | {"Edits": edits, "ShadowSeconds": shadow_seconds} | marks


def access_point_names(machine: str) -> list[str]:
    return ["Edits", "ShadowSeconds", bookmark_name(machine), "Throttles", _orders_name(machine)]


def access_point(ad: Ad, machine: str) -> AccessPoint:
    mark, seconds = ad.get(bookmark_name(machine)), str(ad.get("ShadowSeconds"))
    follows = mark is not None and ad.get("Edits") is True
    return AccessPoint(Bookmark.parse(mark), follows, int(seconds) if re.fullmatch("[0-9]{1,9}", seconds) else 0)
