"""Prints, as one flat JSON object, all that a job can observe of itself and its node."""

import contextlib
import glob
import json
import os
import re
import socket
import subprocess
from pathlib import Path

JOB = os.getppid()  # a static shell, which has changed nothing of what it was started with
seen = {}


def note(name, look):
    try:
        value = look()
    except (OSError, subprocess.SubprocessError) as error:
        value = f"{type(error).__name__}: {getattr(error, 'strerror', '')}"
    seen[name] = value


def text(path):
    return Path(path).read_text(errors="backslashreplace")


def owner(path):
    return "{0.st_uid}:{0.st_gid} {0.st_mode:o}".format(os.stat(path))


for line in text(f"/proc/{JOB}/status").splitlines():
    name, _, value = line.partition(":")
    if re.match("Umask|[UG]id|Groups|Sig[BI]|Cap|NoNewPrivs|Seccomp|TracerPid|Speculation|Cpus|Mems|THP_en", name):
        seen[f"status {name}"] = value.split()
for line in text(f"/proc/{JOB}/limits").splitlines()[1:]:
    seen[f"limit {line[:25].strip()}"] = line[25:].split()
for entry in text(f"/proc/{JOB}/environ").split("\0")[:-1]:
    name, _, value = entry.partition("=")
    if not name.startswith("_CONDOR_ANCESTOR_"):  # named after processes
        seen[f"environment {name}"] = value
for name in ("cmdline", "comm", "oom_score_adj", "personality", "uid_map", "gid_map", "setgroups", "loginuid"):
    note(f"process {name}", lambda name=name: text(f"/proc/{JOB}/{name}"))
for name in ("cwd", "root", "exe"):
    note(f"process {name}", lambda name=name: os.readlink(f"/proc/{JOB}/{name}"))
note("process owner", lambda: owner(f"/proc/{JOB}/environ"))
note("process nice", lambda: os.getpriority(os.PRIO_PROCESS, JOB))
note("process leads", lambda: (os.getsid(JOB) == JOB, os.getpgid(JOB) == JOB))
note("process parent", lambda: text(f"/proc/{text(f'/proc/{JOB}/stat').rpartition(')')[2].split()[1]}/comm"))
note("process children", lambda: len(text(f"/proc/{JOB}/task/{JOB}/children").split()))
for line in text(f"/proc/{JOB}/cgroup").splitlines():
    _, controllers, path = line.split(":", 2)
    seen[f"cgroup {controllers or 'v2'}"] = path
for number in os.listdir(f"/proc/{JOB}/fd"):
    note(f"descriptor {number}", lambda number=number: re.sub(r"\[\d+]", "", os.readlink(f"/proc/{JOB}/fd/{number}")))
for kind in os.listdir("/proc/self/ns"):
    neighbour = os.environ["NEIGHBOUR_NAMESPACES"].split(",")
    note(f"namespace {kind}", lambda kind=kind, shared=neighbour: os.readlink(f"/proc/self/ns/{kind}") in shared)
note("neighbour's descriptors", lambda: os.readlink(f"/proc/{os.environ['NEIGHBOUR']}/fd/0"))

for line in text("/proc/self/mountinfo").splitlines():
    fields, (kind, *_) = line.partition(" - ")[0].split(), line.partition(" - ")[2].split()
    seen.setdefault(f"mount {fields[4]}", []).append((kind, fields[5]))
    if fields[4] == "/":
        seen["propagation"] = sorted(tag.partition(":")[0] for tag in fields[6:])
for path in ("/", "/etc/passwd", "/tmp", "/dev/null", "/proc/1", "/sys/kernel", "."):
    note(f"owner {path}", lambda path=path: owner(path))
for folder in ("/dev", "/proc", "/proc/net", "/sys", "/sys/class", "/sys/class/net", "/sys/fs/cgroup", "."):
    # The starter writes its .update.ad and .execution_overlay.ad at times of its own.
    lasting = re.compile(r"(?!\d+$|\.update\.ad|\.execution_overlay)").match
    note(f"listing {folder}", lambda folder=folder, keep=lasting: sorted(filter(keep, os.listdir(folder))))
for path in (
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/group",
    "/proc/sys/kernel/hostname",
    "/sys/devices/system/cpu/online",
):
    note(f"file {path}", lambda path=path: text(path))

for path in glob.glob("/proc/sys/net/**", recursive=True):
    name = path.removeprefix("/proc/sys/").replace("/", ".")
    is_interfaces = re.match(r"net\.\w+\.(conf|neigh)\.(?!(all|default|lo)\.)", name)
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and not is_interfaces and not name.endswith("_count"):
            seen[f"sysctl {name}"] = text(path).split()

note("interfaces", lambda: sorted(name for _, name in socket.if_nameindex()))
for name in os.listdir("/sys/class/net"):
    if not name.startswith("cdn"):
        note(f"MAC of {name}", lambda name=name: text(f"/sys/class/net/{name}/address"))
listed = subprocess.check_output(["/usr/bin/busybox", "ip", "-o", "address"], text=True).splitlines()
seen["addresses"] = sorted(row.split()[1:4] for row in listed)
for address in ("192.0.2.2", "10.20.0.2", "2001:db8:1::2", "203.0.113.1", "192.0.2.1"):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as unsent:
        note(f"source for {address}", lambda s=unsent, to=address: s.connect((to, 9)) or s.getsockname()[0])
note("routes", lambda: subprocess.check_output(["/usr/bin/busybox", "ip", "route"], text=True))
note("name", lambda: (socket.gethostname(), socket.getfqdn()))
for label, name in (("its host name", socket.gethostname()), ("localhost", "localhost"), ("another host", "far")):
    note(f"address of {label}", lambda name=name: sorted({entry[4][0] for entry in socket.getaddrinfo(name, 0)}))
print(json.dumps(seen))
