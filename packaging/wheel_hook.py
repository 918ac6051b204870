"""Puts the compiled launcher into the wheel. Hatchling loads this, as pyproject.toml says."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LauncherHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # `setup` compiles the source as it is then
            return
        build = runpy.run_path(str(Path(self.root, "condor_docker_net/launcher/build.py")))
        program = Path(self._scratch.name, "launcher")
        try:
            program.write_bytes(build["compile_launcher"]())
        except build["CannotCompile"] as error:
            self.app.display_warning(f"The wheel is built without the launcher: {error}")
            return
        build_data["force_include"][str(program)] = "condor_docker_net/launcher/launcher"
        # A static program needs no C library, so use the oldest manylinux tag that all architectures have.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("linux-", "manylinux_2_17_")
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
