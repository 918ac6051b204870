"""Runs tests/guest/peer.py in jobs and on the two hosts."""

import contextlib
import json

from harness import GUEST, python

_HEAD = f"import json, os, socket, sys, time\nsys.path.insert(0, '{GUEST}')\nfrom peer import *\n"
_PAUSE = "open('paused', 'w').close()\nwhile os.path.exists('paused'): time.sleep(0.5)\n"
REFUSED = "ConnectionRefusedError"


def script(expression, before=""):
    """Shell text that prints the value of a Python expression."""
    return python(f"{_HEAD}{before}\nprint(json.dumps({expression}))")


def on_host(pool, expression, far=False):
    return json.loads(pool.sh(script(expression), far=far))


def in_job(pool, expression, before="", **options):
    """The value, and the job's final ad."""
    job = pool.submit(script(expression, before), **options)
    ad = job.succeeded()
    return json.loads(job.output()), ad


def serving(pool, expression, **options):
    """A job that has evaluated the expression and waits for `resume`, and the value."""
    job = pool.submit(python(f"{_HEAD}json.dump({expression}, open('value', 'w'))\n{_PAUSE}"), **options)
    return job, json.loads(pool.sh(f"cat {job.scratch()}/value"))


@contextlib.contextmanager
def host_serving(pool, expression, far=False):
    """A host evaluates the expression, and keeps what that has started until the block ends."""
    path = pool.sh("mktemp").strip()
    pool.write(path, f"{_HEAD}{expression}\nos.unlink(__file__)\ntime.sleep(900)")
    with pool.background(f"python3 {path}", far=far):
        pool.wait("the server", lambda: pool.attempt(f"test -e {path}").returncode)
        yield
