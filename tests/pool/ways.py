"""Putting the pool on each of the ways in, and off the plugin."""

import contextlib
import json

from harness import CONFIG_D, GUEST, LIBEXEC
from jobs import IDLE


@contextlib.contextmanager
def stock_starters(pool):
    """Each starter reads the configuration anew, so jobs that start meanwhile know nothing of us."""
    dropin = f"{CONFIG_D}/99-condor_docker_net-"
    with pool.changed(f"mv {dropin}* /root", f"mv /root/99-condor_docker_net-* {CONFIG_D}"):
        yield


def sysctl(pool, name, value):
    return pool.changed(f"sysctl -w {name}='{value}'", f"sysctl -w {name}='{pool.sh(f'sysctl -n {name}').strip()}'")


def user_namespaces(pool):
    """Lift the ban of the platform that has one."""
    is_banned = pool.kind == "like-ubuntu"
    return sysctl(pool, "kernel.unprivileged_userns_clone", 1) if is_banned else contextlib.nullcontext()


def wait_for_way(pool, way):
    """The machine ad, once it has the daemon's present reason too. An earlier test's may linger there."""

    def probe():
        ad, told = pool.machine(), pool.sh(f"python3 {GUEST}/ask.py machine")
        reason = json.dumps(ad.get("DockerNetEnterReason"), ensure_ascii=False)
        return ad.get("DockerNetEnter") == way and f"Reason = {reason}" in told and ad

    return pool.wait(f"the way in to be {way}", probe)


@contextlib.contextmanager
def way_in(pool, way):
    """Only the virtual machine has namespace limits of its own. Natively, both trials fail instead."""
    with contextlib.ExitStack() as stack:
        if way == "user":
            stack.enter_context(user_namespaces(pool))
            stack.enter_context(pool.configured("DOCKER_NET_ENTER = user", name="59-way-in"))
        elif way == "host":
            stack.callback(wait_for_way, pool, "privileged")
            if pool.is_vm:
                stack.enter_context(sysctl(pool, "user.max_net_namespaces", 0))
            else:
                stack.callback(pool.reconfig)
                stack.enter_context(pool.changed(*(f"chmod o{s}x {LIBEXEC}/enter {LIBEXEC}/probe" for s in "-+")))
                pool.reconfig()
        wait_for_way(pool, way)
        yield


def assert_waiting(pool, *jobs):
    """Sit out two negotiation cycles, which would have matched them."""
    cycle = "grep 'Started Negotiation Cycle' /var/log/condor/NegotiatorLog | tail -n 1"
    for _ in range(2):
        last = pool.sh(cycle)
        pool.wait("a negotiation cycle", lambda last=last: pool.sh(cycle) != last)
    for job in jobs:
        ad = job.ad()
        assert (ad["JobStatus"], ad.get("NumJobStarts", 0)) == (IDLE, 0)
