"""Manages a bridged job's DHCP lease with pyroute2's packets; its client cannot resume a lease from the journal."""

import asyncio
import contextlib
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from pyroute2.dhcp import messages
from pyroute2.dhcp.dhcp4socket import AsyncDHCP4Socket
from pyroute2.dhcp.enums.dhcp import MessageType, Option
from pyroute2.dhcp.fsm import State
from pyroute2.ext import bpf

from ..errors import Error
from . import namespaces
from .leases import Lease, Refused

ETH_P_IP = 0x0800
SO_ATTACH_FILTER = 26
_CLIENT_PORT = 68
_WANTED = (Option.SUBNET_MASK, Option.ROUTER, Option.LEASE_TIME, Option.RENEWAL_TIME, Option.REBINDING_TIME)
_WAITS = (1, 2, 4, 4)  # seconds for each try; two exchanges fit into the 30 s that Docker gives its drivers


@contextlib.contextmanager
def client(interface: str, mac: str, namespace: Path | None) -> Iterator[Any]:
    """Yield a DHCP socket on the interface. We open it ourselves: pyroute2 would await while inside the namespace."""
    with contextlib.ExitStack() as stack:
        with namespaces.inside(namespace):
            port = AsyncDHCP4Socket(interface)
            socket.socket.__init__(port, socket.AF_PACKET, socket.SOCK_RAW, 0)
            stack.callback(socket.socket.close, port)
            program, _keep_alive = bpf.compile(port.bpf)
            port.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
            port.bind((interface, ETH_P_IP))
            if namespace:  # or the job's kernel would answer the server with "port unreachable"
                with contextlib.suppress(OSError):
                    stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("", _CLIENT_PORT))
        port.setblocking(False)
        port.l2addr = mac
        yield port


async def acquire(port: Any) -> Lease:
    transaction = secrets.randbits(32)
    offer = await _exchange(port, messages.discover(_WANTED), transaction, MessageType.OFFER)
    if "server_id" not in offer.dhcp["options"]:
        raise Error("the DHCP server's offer does not name the server")
    return await _request(port, messages.request_for_offer(_WANTED, offer), transaction)


async def renew(port: Any, lease: Lease) -> Lease:
    state = State.RENEWING if time.time() < lease.rebind_at else State.REBINDING
    renewed = await _request(port, messages.request_for_lease(_WANTED, lease, state), secrets.randbits(32))
    if renewed.ip != lease.ip:
        raise Refused(f"the DHCP server offers {renewed.ip} instead")
    return renewed


async def release(port: Any, lease: Lease) -> None:
    message = messages.release(lease)
    message.dhcp["xid"] = secrets.randbits(32)
    await port.put(message)


async def _request(port: Any, message: Any, transaction: int) -> Lease:
    asked = time.time()
    answer = await _exchange(port, message, transaction, MessageType.ACK)
    options = answer.dhcp["options"]
    try:
        seconds, renew, rebind = (
            options.get(name, 0) % (1 << 32) for name in ("lease_time", "renewal_time", "rebinding_time")
        )
        prefix = IPv4Network(f"0.0.0.0/{options['subnet_mask']}").prefixlen
        gateway = next(iter(options.get("router", ())), None)
        times = (asked + (renew or seconds / 2), asked + (rebind or seconds * 7 / 8), asked + seconds)
        return Lease(answer.dhcp["yiaddr"], prefix, gateway, options["server_id"], answer.eth_src, *times)
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"the DHCP server's answer has no usable {error}") from None


async def _exchange(port: Any, message: Any, transaction: int, expected: int) -> Any:
    message.dhcp["xid"] = transaction
    for wait in _WAITS:
        await port.put(message)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while True:
                    await asyncio.sleep(0)
                    with contextlib.suppress(struct.error, LookupError):  # a torn packet
                        answer = await port.get()
                        if answer.dhcp["xid"] == transaction and answer.message_type == expected:
                            return answer
                        if answer.dhcp["xid"] == transaction and answer.message_type == MessageType.NAK:
                            raise Refused("the DHCP server refuses the address")
    raise Error(f"no DHCP server answered within {sum(_WAITS)} s")
