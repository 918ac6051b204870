"""Docker's remote network driver protocol: JSON over HTTP on a Unix socket that only root can reach."""

import json
import logging
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol

from ..errors import Error
from ..hooks.protocol import GUEST_OPTION, RUN_LABEL
from .links import GATEWAY6, Link

log = logging.getLogger(__name__)

_CONNECTED_ROUTE = 1
_TIMEOUT_SECONDS = 60


class Endpoints(Protocol):
    """Called in the driver's threads. Each is safe to repeat."""

    def create(self, run_id: str, endpoint: str, guest_ports: str | None) -> Link: ...
    def join(self, endpoint: str, namespace: str) -> Link: ...
    def leave(self, endpoint: str) -> None: ...
    def delete(self, endpoint: str) -> None: ...


def answer(method: str, request: dict[str, Any], endpoints: Endpoints) -> dict[str, Any]:
    match method.removeprefix("NetworkDriver."):
        case "Plugin.Activate":
            return {"Implements": ["NetworkDriver"]}
        case "GetCapabilities":
            return {"Scope": "local", "ConnectivityScope": "local"}
        case "CreateEndpoint":
            options = request["Options"] or {}
            link = endpoints.create(str(options.get(RUN_LABEL)), request["EndpointID"], options.get(GUEST_OPTION))
            interface = {"Address": f"{link.address}/{link.prefix}"}
            if link.address6:
                interface["AddressIPv6"] = f"{link.address6}/128"
            if not (request.get("Interface") or {}).get("MacAddress"):
                interface["MacAddress"] = link.mac
            return {"Interface": interface}
        case "Join":
            link = endpoints.join(request["EndpointID"], request["SandboxKey"])
            route = {"Destination": f"{link.gateway}/32", "RouteType": _CONNECTED_ROUTE}
            return {
                "InterfaceName": {"SrcName": link.peer, "DstPrefix": "eth"},
                "Gateway": link.gateway or "",
                "DisableGatewayService": True,  # or a container without a gateway would get a second link
                "GatewayIPv6": GATEWAY6 if link.address6 else "",
                "StaticRoutes": [route] if link.gateway else [],
            }
        case "Leave":
            endpoints.leave(request["EndpointID"])
        case "DeleteEndpoint":
            endpoints.delete(request["EndpointID"])
    return {}


def serve(listener: socket.socket, endpoints: Endpoints) -> None:
    """Answer in background threads, for as long as the process lives."""

    class Handler(BaseHTTPRequestHandler):
        timeout = _TIMEOUT_SECONDS

        def do_POST(self) -> None:
            method = self.path.lstrip("/")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                reply = answer(method, json.loads(body.strip() or "null") or {}, endpoints)
            except (Error, OSError) as error:
                log.error("Docker's %s failed: %s", method, error)
                reply = {"Err": f"{method}: {error}"}
            except KeyError:  # Docker repeats a request that we took and did not answer, but without its body
                reply = {"Err": f"{method}: the daemon was restarted in the middle of this request"}
            data = json.dumps(reply).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.docker.plugins.v1.2+json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, format: str, *arguments: Any) -> None:
            log.debug(format, *arguments)

    server = socketserver.ThreadingUnixStreamServer("", Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(3600,), name="docker driver", daemon=True).start()
