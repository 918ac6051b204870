"""Reads version 1 of the journal, in which a run was one flat object and always HTCondor's."""

from ipaddress import ip_address

from ...core import Entry


def upgrade(old: Entry) -> Entry:
    """Return the entry of version 2 for a run of version 1."""

    def take(names: str, source: Entry = old, **renamed: str) -> Entry:
        pairs = {name: name for name in names.split()} | renamed
        return {new: source[name] for new, name in pairs.items() if name in source}

    job, adopted, grant, chirp = old["job"], old["adopted"], old["grant"], old["chirp"]
    spec = take("id job uid started cgroup mode policy privileged is_container services loopback_ports") | {
        "names": [f"{job['cluster']}.{job['proc']}", str(job["cluster"]), job["global_id"], job["slot"]],
        "supervisor": [old["starter"], old["starter_birth"]],
        "supervisor_program": "condor_starter",
        "can_be_held": bool(chirp) and not old["fallback"],
        "scheduler_ports": [[chirp["host"], chirp["port"]]] if chirp and ip_address(chirp["host"]).is_loopback else [],
    }
    phases = {"RELEASED": old["cleaned"], "MEASURED": old["ended"], "RUNNING": old["connected"], "STARTING": True}
    state = take("ended failed_starts gaps usage sampled sampled_usage rates peak_rates series", was_let_in="connected")
    state |= {"spec": spec, "phase": next(name for name in phases if phases[name]), "failure": _failure(old)}
    is_ready = old["link_ready"] if old["is_container"] else old["namespace_ready"]
    parts = {
        "container": take("endpoint", sandbox="container_namespace"),
        "namespace": take("interfaces traffic", grant),
        "policy": take("tally over_quota", earlier="earlier_tally")
        | {"table": old["link"]["name"] if old["filtered"] else None},
        "bridge": take("lease"),
        "link": take("link", traffic="earlier_links", earlier="earlier_links") | {"is_ready": is_ready},
        "ports": take("host_ports"),
        "cgroup": take("slice device_io device_stacks page_cache_peak") | {"annex": adopted["slice"]},
        "sockets": take("socket_map", address="host_address"),
        "adopted": adopted,
        "guests": take("", adopted, uses_docker="creates_containers", by_endpoint="guests"),
        "devices": grant,
        "hooks": take("printed"),
        "htcondor": take("ad_digest earlier start_date fallback stale directory job_pid", endpoint="chirp"),
    }
    parts["guests"]["is_routing"] = adopted["forwarded"]["network_in"] is not None
    return {"run": state, "parts": parts}


def _failure(old: Entry) -> Entry | None:
    """A run that had given up and is still there was left to run uncounted."""
    if old["hold_reason"]:
        return {"verdict": "hold", "reason": old["hold_reason"], "at_start": bool(old["refusal"])}
    if old["refusal"]:
        return {"verdict": "requeue", "reason": old["refusal"]}
    return {"verdict": "uncounted", "reason": "; ".join(old["gaps"][-1:])} if old["gave_up"] else None
