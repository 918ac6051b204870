"""What the tests of rate limits and of staging share."""

import contextlib
import json
import time

from harness import GUEST, MB, get

WEB = 5003
CLASSES = "DOCKER_NET_CLASSES = storage\nDOCKER_NET_CLASS_STORAGE = 10.20.0.0/24\n"
STORAGE = "10.20.0.2"
# A user's own transfer plugin, for URLs such as own://HOST/N.
OWN_PLUGIN = f"""#!/usr/bin/python3
import re, sys, urllib.request
if "-classad" in sys.argv:
    sys.exit(print('MultipleFileSupport = true\\nPluginType = "FileTransfer"\\nSupportedMethods = "own"'))
asked = open(sys.argv[sys.argv.index("-infile") + 1]).read()
url, name = (re.search(key + ' = "(.*?)"', asked)[1] for key in ("Url", "LocalFileName"))
host, count = url.removeprefix("own://").split("/")
urllib.request.urlretrieve(f"http://{{host}}:{WEB}/{{count}}", name)
result = f'[TransferSuccess = true; TransferUrl = "{{url}}"; TransferFileName = "{{name}}"]'
open(sys.argv[sys.argv.index("-outfile") + 1], "w").write(result)
"""


def greedy(host="192.0.2.2", connections=1):
    return f"({get(10**6 * MB, host)}) &\n" * connections + "wait\n"


def url(count, host="192.0.2.2"):
    return f"http://{host}:{WEB}/{count}"


@contextlib.contextmanager
def web_server(pool):
    with pool.background(f"python3 {GUEST}/web.py {WEB}", far=True):
        pool.wait("the web server", lambda: pool.sh(f"ss -Hltn 'sport = {WEB}'", far=True))
        yield


def running(node):
    """What the node's daemon says of each job just now, by its id."""
    rows = json.loads(node.sh("condor_docker_net status --json"))
    return {f"{row['ClusterId']}.{row['ProcId']}": row for row in rows}


def all_moving(nodes, jobs, figure="NetworkIn"):
    def probe():
        rows = {name: row for node in nodes for name, row in running(node).items()}
        return all((rows.get(job.id, {}).get(figure) or 0) > 50_000 for job in jobs)

    nodes[0].wait("the jobs' traffic", probe)


def rates(nodes, seconds, way="tx"):
    """Mb/s by job, from the counters of the links and the kernel's clock. What a link sends, its job receives."""
    script = (
        f"cut -d' ' -f1 /proc/uptime; for d in /sys/class/net/cdnet*; do cat $d/ifalias $d/statistics/{way}_bytes; done"
    )

    def look():
        found = {}
        for node in nodes:
            now, *lines = node.attempt(script).stdout.splitlines()
            found |= {
                job.split()[1]: (float(now), int(count)) for job, count in zip(lines[::2], lines[1::2], strict=True)
            }
        return found

    before = look()
    time.sleep(seconds)
    after = look()
    return {job: (after[job][1] - count) / 125_000 / (after[job][0] - then) for job, (then, count) in before.items()}
