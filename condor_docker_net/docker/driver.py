"""Docker's remote network driver protocol: JSON over HTTP on a Unix socket that only root can reach."""

import json
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from tornado import httpserver, web

from ..errors import Error
from ..logs import log

_CONNECTED_ROUTE = 1
_FIXED: dict[str, Any] = {
    "Plugin.Activate": {"Implements": ["NetworkDriver"]},
    "NetworkDriver.GetCapabilities": {"Scope": "local", "ConnectivityScope": "local"},
}

Message = dict[str, Any]


def interface(link: Any, request: Message) -> Message:
    """Return the answer to CreateEndpoint for a network.links.Link."""
    fields = {"Address": f"{link.address}/{link.prefix}"}
    if link.address6:
        fields["AddressIPv6"] = f"{link.address6}/128"
    if not (request.get("Interface") or {}).get("MacAddress"):
        fields["MacAddress"] = link.mac
    return {"Interface": fields}


def routes(link: Any) -> Message:
    """Return the answer to Join."""
    # The kernel's own route to fe80::/64 comes only some time after the link, and Docker 26 does not wait.
    gateways = [f"{link.gateway}/32"] * bool(link.gateway) + [f"{link.gateway6}/128"] * bool(link.gateway6)
    return {
        "InterfaceName": {"SrcName": link.peer, "DstPrefix": "eth"},
        "Gateway": link.gateway or "",
        "DisableGatewayService": True,  # or a container without a gateway would get a second link
        "GatewayIPv6": link.gateway6 or "",
        "StaticRoutes": [{"Destination": gateway, "RouteType": _CONNECTED_ROUTE} for gateway in gateways],
    }


def serve(listener: socket.socket, answer: Callable[[str, Message], Awaitable[Message]]) -> None:
    """Answer Docker on the running event loop from now on."""

    class Handler(web.RequestHandler):
        async def post(self, method: str) -> None:
            try:
                request = json.loads(self.request.body.strip() or "null") or {}
                self.write(_FIXED.get(method) or await answer(method.removeprefix("NetworkDriver."), request))
            except (Error, OSError) as error:
                log.error("Docker's %s failed: %s", method, error)
                self.write({"Err": f"{method}: {error}"})
            except KeyError:  # Docker repeats a request that we took and did not answer, but without its body
                self.write({"Err": f"{method}: the daemon was restarted in the middle of this request"})

    listener.setblocking(False)
    httpserver.HTTPServer(web.Application([("/(.*)", Handler)]), no_keep_alive=True).add_socket(listener)
