"""Finds the job behind a port or an address: in the connection log, or in the ledger for jobs that are not logged."""

import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from .. import paths
from ..values import Job, Record
from .connections import Connection, Gap, Log
from .ledger import Ledger

_PROTOCOLS = {getattr(socket, f"IPPROTO_{name.upper()}"): name for name in ("tcp", "udp", "icmp", "icmpv6", "sctp")}
UNLOGGED_MODES = ("host", "bridge")


@dataclass(frozen=True)
class Answer:
    matches: list[dict[str, object]]
    suspects: list[Record]  # runs that were under way then, in a mode whose connections are not logged
    gaps: list[Gap]


def ask(ledger: Path, begin: float, end: float, address: IPv4Address | IPv6Address | None, port: int | None) -> Answer:
    runs = {record.run_id: record for record in Ledger(ledger).during(begin, end)}
    during = runs.values()
    log = Log(paths.connections(ledger))
    packed = address.packed if address else None
    connections, gaps = log.find(begin, end, packed, port) if log.path.exists() else ([], [])
    # conntrack keeps a connection for a while after its job has gone, so drop the runs that had already ended.
    over = Ledger(ledger).over({connection.run_id for connection in connections} - runs.keys())
    matches = [_of_connection(one, runs.get(one.run_id)) for one in connections if one.run_id not in over]
    connected = {connection.run_id for connection in connections}
    holders = [
        record
        for record in during
        if address and record.address == str(address) and record.mode != "host" and record.run_id not in connected
        if port is None or record.mode != "nat"
    ]
    matches += map(_of_holder, holders)
    suspects = [record for record in during if record.mode in UNLOGGED_MODES and record not in holders]
    return Answer(matches, suspects, list(gaps))


def _of_job(job: Job) -> dict[str, object]:
    return {
        "GlobalJobId": job.global_id,
        "ClusterId": job.cluster,
        "ProcId": job.proc,
        "DockerNetRun": job.run_number,
        "Owner": job.owner,
        "Slot": job.slot,
    }


def _of_connection(connection: Connection, run: Record | None) -> dict[str, object]:
    protocol, inbound, job_address, job_port, address, port, remote_address, remote_port = connection.ends
    ends = [when for when in (connection.forgotten, run and run.ended) if when]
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
    }


def _of_holder(run: Record) -> dict[str, object]:
    """Return the match for a run that held the address but has no logged connection."""
    times = {"From": int(run.started), "Until": run.ended and int(run.ended)}
    unknown = dict.fromkeys(("Protocol", "Direction", "JobPort", "Port", "RemoteAddress", "RemotePort"))
    return _of_job(run.job) | times | unknown | {"NetworkAddress": run.address, "Address": run.address}
