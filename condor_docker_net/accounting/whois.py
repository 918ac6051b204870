"""Finds the job behind a port or an address: in the connection log, or in the ledger for jobs that are not logged."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from .. import paths
from ..values import Job, Record
from .connections import Connection, Gap, Log, Question
from .ledger import Ledger

_PROTOCOLS = {getattr(socket, f"IPPROTO_{name.upper()}"): name for name in ("tcp", "udp", "icmp", "icmpv6", "sctp")}
UNLOGGED_MODES = ("host", "bridge")
_COUNTS = ("BytesIn", "BytesOut")

Match = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    matches: list[Match]
    suspects: list[Record]  # runs that were under way then, in a mode whose connections are not logged
    gaps: list[Gap]


def ask(ledger: Path, question: Question) -> Answer:
    during = Ledger(ledger).during(question.begin, question.end)
    log = Log(paths.connections(ledger))
    connections, gaps = log.find(question) if log.path.exists() else ([], [])
    connected = {connection.run_id for connection in connections}
    matches = of_connections(connections, Ledger(ledger).ends(connected), question)
    address = str(ip_address(question.address)) if question.address and not question.to else None
    holders = [
        record
        for record in during
        if address and record.address == address and record.run_id not in connected
        if record.mode not in ("host", "node")  # whose address is the node's
        if question.port is None or record.mode != "nat"
    ]
    suspects = [record for record in during if record.mode in UNLOGGED_MODES and record not in holders]
    return Answer(matches + list(map(_of_holder, holders)), suspects, gaps)


def of_connections(connections: Iterable[Connection], ends: Mapping[str, float], question: Question) -> list[Match]:
    """Return the matches, given the ends of the runs that are over. conntrack keeps a connection after its job."""
    timed = ((one, cut_off(one, ends)) for one in connections)
    return [_of_connection(one, end) for one, end in timed if end is None or end >= question.begin]


def cut_off(connection: Connection, ends: Mapping[str, float]) -> float | None:
    """Return the end of a connection's job, unless the node itself opened it after that, for the job's output."""
    _, inbound, job_address, _, address, *_ = connection.ends
    end, is_nodes = ends.get(connection.run_id), not inbound and job_address == address  # and so not translated
    return None if end is None or (is_nodes and connection.opened >= int(end)) else end


def summary(matches: Iterable[Match]) -> list[Match]:
    """Return a row for each run on each slot, with its connections and their bytes, the most bytes first."""
    runs: dict[object, list[Match]] = defaultdict(list)
    for match in matches:
        runs[match["GlobalJobId"], match["DockerNetRun"], match["Slot"]].append(match)
    rows = []
    for own in runs.values():
        untils = [match["Until"] for match in own]
        row = {name: own[0][name] for name in _of_job(Job("", 0, 0, 0))}
        row |= {"From": min(match["From"] for match in own), "Until": None if None in untils else max(untils)}
        row["Connections"] = sum(match["Protocol"] is not None for match in own)
        for name in _COUNTS:
            known = [match[name] for match in own if match[name] is not None]
            row[name] = sum(known) if known else None
        rows.append(row)
    return sorted(rows, key=lambda row: (sum(row[name] or 0 for name in _COUNTS), row["Connections"]), reverse=True)


def _of_job(job: Job) -> Match:
    return {
        "GlobalJobId": job.global_id,
        "ClusterId": job.cluster,
        "ProcId": job.proc,
        "DockerNetRun": job.run_number,
        "Owner": job.owner,
        "Slot": job.slot,
    }


def _of_connection(connection: Connection, ended: float | None) -> Match:
    protocol, inbound, job_address, job_port, address, port, remote_address, remote_port = connection.ends
    ends = [when for when in (connection.forgotten, ended) if when]
    return _of_job(connection.job) | {
        "From": connection.opened,
        "Until": int(min(ends)) if ends else None,
        "Protocol": _PROTOCOLS.get(protocol, str(protocol)),
        "Direction": "in" if inbound else "out",
        "NetworkAddress": str(ip_address(job_address)),
        "JobPort": job_port or None,
        "Address": str(ip_address(address)),
        "Port": port or None,
        "RemoteAddress": str(ip_address(remote_address)),
        "RemotePort": remote_port or None,
        **dict(zip(_COUNTS, connection.counts, strict=True)),
    }


def _of_holder(run: Record) -> Match:
    """Return the match for a run that held the address but has no logged connection."""
    times = {"From": int(run.started), "Until": run.ended and int(run.ended)}
    unknown = dict.fromkeys(("Protocol", "Direction", "JobPort", "Port", "RemoteAddress", "RemotePort", *_COUNTS))
    return _of_job(run.job) | times | unknown | {"NetworkAddress": run.address, "Address": run.address}
