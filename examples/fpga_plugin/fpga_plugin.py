"""A device plugin for cards that each have a directory, with a file `state` and a directory `firmware`."""

from collections.abc import Sequence
from pathlib import Path

from condor_docker_net.devices import Allocation, Device, DevicePlugin, Launch, Mount, Volume


class Fpga(DevicePlugin):
    def list_devices(self) -> Sequence[Device]:
        states = {card.name: (card / "state").read_text().strip() for card in Path(self.arguments[0]).iterdir()}
        return [Device(name, healthy=state == "ok", reason=state) for name, state in sorted(states.items())]

    def allocate(self, devices: Sequence[str], launch: Launch) -> Allocation:
        self._log(devices, f"allocate {launch.job} {launch.runtime}")
        firmware = [Mount(f"{self.arguments[0]}/{name}/firmware", f"/opt/fpga/{name}") for name in devices]
        return Allocation({"FPGAS": " ".join(devices)}, mounts=firmware, volumes=[Volume("/opt/fpga/work")])

    def release(self, devices: Sequence[str], launch: Launch) -> None:
        self._log(devices, f"release {launch.job}")

    def _log(self, devices: Sequence[str], event: str) -> None:
        for name in devices:
            with Path(self.arguments[0], name, "log").open("a") as log:
                print(event, file=log)
