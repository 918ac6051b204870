"""The text of our HTCondor drop-ins."""

import textwrap
from collections.abc import Iterable, Mapping

from .. import attributes
from ..access_point import throttle_desk
from ..accounting import log_copy
from ..cgroups.layout import LEAF
from ..errors import Hold
from ..paths import EPOCHS, LIBEXEC, LOG, NODE_CONF, OFFLINE, WHOIS
from ..schedulers.htcondor import node_conf, pool_whois, postcmd, request
from ..schedulers.htcondor.conflicts import CRON_JOB
from ..schedulers.htcondor.hooks import site_hook
from ..settings import ads, knobs, parsers
from ..settings.config import Config
from ..wire.protocol import BEFORE_TRANSFER, GATE, HOOK_KEYWORD, OPT_IN, SITE_HOOKS, SITE_VIEW

EP_NAME = "99-condor_docker_net-ep.conf"
AP_NAME = "99-condor_docker_net-ap.conf"
REMOVAL_NAME = "99-condor_docker_net-removal.conf"
MASTER_DAEMON = "CONDOR_DOCKER_NET"
INGEST_DAEMON = "CONDOR_QACCT_INGEST"
REMOVING = "DockerNetRemoving"
REMOVAL = f"""\
# condor_docker_net is being removed, and no job starts here meanwhile.
# `condor_docker_net setup --remove` goes on with that, and `condor_docker_net setup` calls it off.
{REMOVING} = true
STARTD_ATTRS = $(STARTD_ATTRS) {REMOVING}
START = ($(START)) && false
STARTD.WithinResourceLimits = false
"""


def _dropin(purpose: str, sections: Iterable[str], tail: str = "") -> str:
    return (
        f"# condor_docker_net: {purpose}\n"
        "# `condor_docker_net setup` rewrites this file. Put your own settings in another.\n\n"
        "# We read the configuration with this variable set, to see it as the site wrote it.\n"
        f"if ! $ENV({SITE_VIEW}:false)\n\n" + "\n".join(sections) + "\nendif\n" + tail
    )


def _chirp_prefixes() -> str:
    names = ", ".join([*attributes.ALL_NAMES, "*" + attributes.HOST_PORT_SUFFIX])
    lines = " \\\n  ".join(textwrap.wrap(names, 100))
    return f"CHIRP_DELAYED_UPDATE_PREFIX = $(CHIRP_DELAYED_UPDATE_PREFIX), \\\n  {lines}\n"


def _under_master(name: str, program: str, arguments: str) -> str:
    return f"""\
DAEMON_LIST = $(DAEMON_LIST) {name}
{name} = {program}
{name}_ARGS = {arguments}
MASTER_{name}_BACKOFF_CONSTANT = 1
MASTER_{name}_BACKOFF_CEILING = 2
"""


def execute_point() -> str:
    """Return the drop-in, which is the same on every node."""
    varying = request.MAX_SERVICES + request.MAX_STALE + ads.MAX_PRINTED + 4 * parsers.MAX_CLASSES
    slots = 2 * (len(attributes.ALL_NAMES) + varying)
    sections = [
        f"""\
# STARTER.X wins over X in any file, and our hooks go on to run whatever X names.
STARTER.STARTER_JOB_HOOK_KEYWORD = {HOOK_KEYWORD}
{HOOK_KEYWORD}_HOOK_PREPARE_JOB = {LIBEXEC}/prepare
{HOOK_KEYWORD}_HOOK_{BEFORE_TRANSFER} = {LIBEXEC}/{site_hook.role_of(BEFORE_TRANSFER)}
STARTER.USER_JOB_WRAPPER = {LIBEXEC}/wrapper
if defined DOCKER
  STARTER.DOCKER = {LIBEXEC}/docker
endif
""",
        f"""\
# The final totals are read in a PostCmd. The prepare hook removes a user's own, unless the site allows them.
STARTER.{postcmd.ALLOW_KNOB} = \\
  (TARGET.{postcmd.PREPARED} =?= true) || ($({postcmd.ALLOW_KNOB}:false))
""",
        f"""\
# A parent cgroup for each starter, which outlives the job's own.
if defined BASE_CGROUP
  STARTER.BASE_CGROUP = $(BASE_CGROUP)/{LEAF.format("$(PID)")}
endif
""",
        f"""\
# What the daemon may write to the job ad, without using up the job's own allowance.
{_chirp_prefixes()}CHIRP_DELAYED_UPDATE_MAX_ATTRS = ($(CHIRP_DELAYED_UPDATE_MAX_ATTRS)) + {slots}
""",
        f"""\
# The daemon's health and offers, in the machine ad. No job starts here that could not be counted or served.
STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) {CRON_JOB}
# Through a shell, since the startd never tries a program again that was missing once.
STARTD_CRON_{CRON_JOB}_EXECUTABLE = /bin/sh
STARTD_CRON_{CRON_JOB}_ARGS = "-c 'exec {LIBEXEC}/cron'"
STARTD_CRON_{CRON_JOB}_MODE = WaitForExit
STARTD_CRON_{CRON_JOB}_PERIOD = 2s
STARTD_CRON_{CRON_JOB}_RECONFIG = true
# In a trial, that goes only for the jobs that opt in.
START = ($(START)) && {GATE}
# For slots with another START. Before HTCondor 25.10, the cron job adds this to their Requirements.
DockerNetGate = {GATE}
SLOT_REQUIREMENTS_CLAUSES = $(SLOT_REQUIREMENTS_CLAUSES) DockerNetGate
""",
        f"""\
# Lets `whois --pool` fetch the connection log's copy with condor_fetchlog, which only administrators may use.
{pool_whois.SUBSYSTEM}_LOG = {WHOIS / log_copy.INDEX}
""",
        f"""\
# What depends on this host and on the site's knobs, such as the resources. The daemon keeps that file current.
{node_conf.MADE_FOR} = nothing
include ifexist : {NODE_CONF}
# The devices that their plugins find unhealthy.
include ifexist : {OFFLINE}
""",
    ]
    wrap = textwrap.TextWrapper(110, initial_indent="# ", subsequent_indent="# ").fill
    defaults = "".join(f"#\n{wrap(k.help)}\n#{k.name} = {k.default}".rstrip() + "\n" for k in knobs.KNOBS.values())
    return _dropin("the execute point's part.", sections, f"\n# The knobs, with their defaults.\n{defaults}")


def of_node(config: Config, master_runs: str | None, resources: Mapping[str, str]) -> str:
    """Return the text of node.conf. `master_runs` is our program, if condor_master is to keep the daemon running."""
    head = "# condor_docker_net writes this file, and its drop-in includes it.\n"
    sections = [f"{head}{node_conf.MADE_FOR} = {node_conf.digest(config)}\n", *_site_hooks(config)]
    sections.append(_machine_resources(config, resources))
    if master_runs:
        comment = "# There is no systemd here, so condor_master keeps the daemon running.\n"
        sections.append(comment + _under_master(MASTER_DAEMON, master_runs, f"daemon --log {LOG}"))
    return "\n".join(sections)


def _machine_resources(config: Config, resources: Mapping[str, str]) -> str:
    """One that the site defines itself stays the site's."""
    kinds = ("MACHINE_RESOURCE_", "MACHINE_RESOURCE_INVENTORY_")
    ours = [name for name in resources if not any(config.site.get(kind + name.upper()) for kind in kinds)]
    lines = [f"MACHINE_RESOURCE_{name} = {resources[name]}\n" for name in ours]
    if config.site.get("MACHINE_RESOURCE_NAMES"):
        lines.append(f"MACHINE_RESOURCE_NAMES = $(MACHINE_RESOURCE_NAMES) {' '.join(ours)}\n")
    return "# What jobs can request. The startd reads these only when it starts.\n" + "".join(lines)


def _site_hooks(config: Config) -> list[str]:
    kinds = [kind for kind in SITE_HOOKS if config.site_hooks(kind)]
    lines = [f"{HOOK_KEYWORD}_HOOK_{kind} = {LIBEXEC}/{site_hook.role_of(kind)}\n" for kind in kinds]
    if timeouts := [f"$({name}_TIMEOUT:30)" for name in config.site_hooks("JOB_EXIT")]:
        lines.append(f"{HOOK_KEYWORD}_HOOK_JOB_EXIT_TIMEOUT = max({{{', '.join(timeouts)}}})\n")
    return ["# Our keyword replaces the site's, so these pass its other hooks on.\n" + "".join(lines)] * bool(lines)


def _is_word(name: str) -> str:
    """Return the condition that an attribute is a bare word, such as `fast`, which names no other."""
    return f'(isUndefined({name}) && regexp("^(?!undefined)[a-z]+$", unparse({name}), "i"))'


def access_point(program: str) -> str:
    reason = attributes.HOLD_REASON
    sections = [
        f"# What execute points may write to the job ad.\n{_chirp_prefixes()}",
        f"""\
# Tells execute points so; for jobs without the mark they send Chirp* copies as well.
JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) DockerNet
JOB_TRANSFORM_DockerNet = SET {attributes.ACCESS_POINT_MARK} 1
""",
        f"""\
# Holds a job that has used its quota, or that one of the admin's hooks refuses.
SYSTEM_PERIODIC_HOLD_NAMES = $(SYSTEM_PERIODIC_HOLD_NAMES) DockerNet
SYSTEM_PERIODIC_HOLD_DockerNet = isString({reason}) && DockerNetRunStart =?= JobCurrentStartDate && JobStatus == 2
SYSTEM_PERIODIC_HOLD_DockerNet_REASON = {reason}
SYSTEM_PERIODIC_HOLD_DockerNet_SUBCODE = {attributes.HOLD_CODE} ?: 0
""",
        f"""\
# Lets a node write to the job's log when the policy affects the job.
JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) DockerNetLog
JOB_TRANSFORM_DockerNetLog @=end
  REQUIREMENTS JobUniverse == 5 && WantRemoteUpdates =?= undefined && WantDelayedUpdates =!= false
  SET WantRemoteUpdates true
@end

# `throttle --pool` proves the administrator's right by fetching this file with condor_fetchlog.
SCHEDD.{throttle_desk.SUBSYSTEM}_LOG = $(LOCK)/{throttle_desk.KEY_FILE}
""",
        f"""\
# A job with such a request would match nowhere, and wait forever.
SYSTEM_PERIODIC_HOLD_NAMES = $(SYSTEM_PERIODIC_HOLD_NAMES) DockerNetRate DockerNetVLAN
SYSTEM_PERIODIC_HOLD_DockerNetVLAN = JobStatus == 1 && (isString(RequestedVLAN) || {_is_word("RequestedVLAN")})
SYSTEM_PERIODIC_HOLD_DockerNetVLAN_SUBCODE = {Hold.MALFORMED_VLAN:d}
SYSTEM_PERIODIC_HOLD_DockerNetVLAN_REASON = "RequestedVLAN is not a number; mend it with condor_qedit"
SYSTEM_PERIODIC_HOLD_DockerNetRate = JobStatus == 1 && \\
  (isError(RequestBandwidth < 0) || RequestBandwidth < 0 || {_is_word("RequestBandwidth")})
SYSTEM_PERIODIC_HOLD_DockerNetRate_SUBCODE = {Hold.MALFORMED_BANDWIDTH:d}
SYSTEM_PERIODIC_HOLD_DockerNetRate_REASON = "RequestBandwidth is not a number of Mb/s; mend it with condor_qedit"

# So would one that misspells request_bandwidth, since condor_submit takes any word for a resource.
JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) DockerNetSpelling
JOB_TRANSFORM_DockerNetSpelling @=end
  REQUIREMENTS regexp("TARGET[.](?!bandwidth )ba[ndwith_]{{4,9}} >=", unparse(Requirements), "i")
  SET DockerNetMisspelt true
@end
SUBMIT_REQUIREMENT_NAMES = $(SUBMIT_REQUIREMENT_NAMES) DockerNetSpelling
SUBMIT_REQUIREMENT_DockerNetSpelling = DockerNetMisspelt =!= true
SUBMIT_REQUIREMENT_DockerNetSpelling_REASON = "No node has that resource; did you mean request_bandwidth?"
SUBMIT_REQUIREMENT_DockerNetSpelling_IS_WARNING = true

# One with a fraction would match, be refused by the startd, and keep its owner's other jobs from that node.
JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) DockerNetRate
JOB_TRANSFORM_DockerNetRate @=end
  REQUIREMENTS isReal(RequestBandwidth)
  SET RequestBandwidth ceiling($(MY.RequestBandwidth))
@end
""",
        f"""\
# A node without the plugin would ignore these requests, and so would one in a trial unless the job opts in.
JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) DockerNetRequests
JOB_TRANSFORM_DockerNetRequests @=end
  REQUIREMENTS JobUniverse == 5 && ({OPT_IN} =?= true || \\
    InboundConnectivity =?= true || OutboundConnectivity =?= false || RequestedVLAN =!= undefined)
  SET Requirements ($(MY.Requirements)) && TARGET.DockerNetHealthy
  SET {OPT_IN} true
@end
""",
        """\
# The starter applies StackSize to itself, and with a smaller one crashes before any hook runs, again and again.
JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) DockerNetStack
JOB_TRANSFORM_DockerNetStack @=end
  REQUIREMENTS isInteger(StackSize) && StackSize > 0 && StackSize < 384 * 1024
  SET StackSize 524288
@end
""",
        f"""\
# Each run's ad, for the ledger that condor_qacct reads. A folder that the site chose is read, but not emptied.
if ! defined JOB_EPOCH_HISTORY_DIR
  JOB_EPOCH_HISTORY_DIR = $(SPOOL)/{EPOCHS}
endif
VALID_SPOOL_FILES = $(VALID_SPOOL_FILES) {EPOCHS}

# Not a cron job of the schedd, which would learn of it only at a restart.
{_under_master(INGEST_DAEMON, program, "ingest --follow")}""",
    ]
    return _dropin("the access point's part.", sections)
