"""Passes the requests of Docker to its network driver on to the runs that they concern."""

from functools import partial

from ..core import Runs, StartFailed, Verdict
from ..core.parts import Container, Guests, Link
from ..docker import driver
from ..errors import Error
from ..network import links
from ..wire.protocol import GUEST_OPTION, HOLD_MARK, RUN_LABEL


async def answer(runs: Runs, method: str, request: driver.Message) -> driver.Message:
    if method == "CreateEndpoint":
        return driver.interface(await _create(runs, request["EndpointID"], request["Options"] or {}), request)
    if method not in ("Join", "Leave", "DeleteEndpoint"):
        return {}
    endpoint = request["EndpointID"]
    container = next((part for part in runs.parts(Container) if part.record.endpoint == endpoint), None)
    guests = next((part for part in runs.parts(Guests) if endpoint in part.record.by_endpoint), None)
    if method == "Join":
        link = guests.record.by_endpoint[endpoint].link if guests else await _join(container, request["SandboxKey"])
        return driver.routes(link)
    if method == "Leave" and container:
        container.leave()
    if method == "DeleteEndpoint" and guests:  # a job's own link stays until its counters are read
        guests.run.post("deleting a container's link", partial(guests.unlink, endpoint))
    return {}


async def _create(runs: Runs, endpoint: str, options: dict[str, str]) -> links.Link | None:
    run, guest_ports = runs.by_id.get(str(options.get(RUN_LABEL))), options.get(GUEST_OPTION)
    if run and guest_ports is None and run.spec.is_container and run.spec.has_link:
        return await run.attempt(partial(run.part(Container).create_endpoint, endpoint))
    if run and guest_ports is not None and not run.spec.is_container and run.part(Link).record.is_ready:
        return await run.mailbox.call(partial(run.part(Guests).link, endpoint, guest_ports))
    raise Error("this network is only for the containers of running jobs")


async def _join(container: Container | None, namespace: str) -> links.Link | None:
    if not container:
        raise Error("the endpoint belongs to no running job")
    try:
        return await container.run.attempt(partial(container.join, namespace))
    except StartFailed as error:
        raise Error(f"{HOLD_MARK * (error.failure.verdict is Verdict.HOLD)}{error}") from None
