"""Reading the configuration with each series of HTCondor's Python bindings that we allow."""

import json
import subprocess
import sys

import pytest
from shipped import pip

from condor_docker_net.settings.config import Config

EXPRESSION = 'ifThenElse(TARGET.Owner == "alice", 1, 0)'
TYPED = "import htcondor2 as h; print(*(name for name in h.param if not isinstance(h.param[name], str)))"
SITE = """
STARTER_UPDATE_INTERVAL = 5 * $(MINUTE)
DISABLE_SETUID = (1 < 2)
MINUTE = 60
STARTER.DOCKER_NET_QUOTA = $(MINUTE) GB
DOCKER_NET_EGRESS @=end
  deny any
@end
"""


@pytest.mark.parametrize("series", ["24.0", "25.0", "installed"])
def test_any_knob_may_be_an_expression(series, tmp_path):
    def python(*words):
        return subprocess.check_output([sys.executable, *words], env=environment, text=True)

    if series != "installed":
        pip("install", "--no-deps", "--target", tmp_path / "lib", f"htcondor=={series}.*")
    environment = {"PYTHONPATH": str(tmp_path / "lib"), "CONDOR_CONFIG": str(config := tmp_path / "config")}
    config.write_text("")
    assert series == "installed" or f" {series}." in python("-c", "import htcondor2; print(htcondor2.version())")
    # The library itself reads some knobs as it starts, as any of HTCondor's programs does.
    names = [name for name in python("-c", TYPED).split() if name.startswith(("JOB_", "STARTER_", "DAGMAN_", "VM_"))]
    assert len(names) > 50
    config.write_text("".join(f"{name} = {EXPRESSION}\n" for name in names) + SITE)
    site = json.loads(python("-m", "condor_docker_net.settings.dump"))[0]
    assert {site[name] for name in names if name not in SITE} == {EXPRESSION}
    assert (site["STARTER.DOCKER_NET_QUOTA"], site["DOCKER_NET_EGRESS"].strip()) == ("60 GB", "deny any")
    assert (Config(site).starter_interval, Config(site).is_true("DISABLE_SETUID")) == (300, True)
    assert not Config(site).is_true(names[0]) and not Config(site).is_false(names[0])
