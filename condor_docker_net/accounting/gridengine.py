"""Formats runs as lines of Grid Engine's accounting(5), for its qacct and other tools that read that file."""

from .reports import END, START, Run, cpu_seconds, machine

HEADER = "# Version: 8.1.9\n# Written by condor_docker_net export\n"
_FAILED_AFTER_JOB = 100  # sge_status(5): "assumedly after job", as for one that was killed
_NONE = "NONE"
_BLOCK_BYTES = 512
_GIGABYTE = 1 << 30
_MAX_TEXT = 200  # qacct reads a line into a buffer of fixed size
_MAX_UNSIGNED = (1 << 32) - 1
_PARALLEL = 11


def _text(value: str | None, default: str = _NONE) -> str:
    """Return a text that is safe as a field. The format has no quoting, so colons and control characters become _."""
    safe = ("_" if letter == ":" or not letter.isprintable() else letter for letter in (value or "")[:_MAX_TEXT])
    return "".join(safe).strip() or default


def line(run: Run) -> str:
    """Return a run's line. Unknown figures become 0, and traffic, which has no field, goes into `category`."""
    user, system = run.get("RemoteUserCpu", 0), run.get("RemoteSysCpu", 0)
    read, written = run.get("BlkioReadBytes", 0), run.get("BlkioWriteBytes", 0)
    status = 128 + run["ExitSignal"] if "ExitSignal" in run else run.get("ExitCode")
    traffic = [f"{name}={run[name]}" for name in ("NetworkIn", "NetworkOut") if name in run]
    fields = {
        "qname": _text(run["GlobalJobId"].partition("#")[0], "condor"),
        "hostname": _text(machine(run), "UNKNOWN"),
        "group": _text(run.get("AcctGroup")),
        "owner": _text(run["Owner"]),
        "job_name": _text(run.get("JobBatchName")),
        "job_number": run["ClusterId"],
        "account": "condor",
        "priority": 0,
        "submission_time": run.get("QDate", run[START]),
        "start_time": run[START],
        "end_time": run[END],
        "failed": _FAILED_AFTER_JOB if "VacateReason" in run or status is None else 0,
        "exit_status": min(status or 0, _MAX_UNSIGNED),
        "ru_wallclock": max(run[END] - run[START], 0),
        "ru_utime": f"{user:.6f}",
        "ru_stime": f"{system:.6f}",
        "ru_maxrss": run.get("MemoryPeakAnonBytes", 1024 * run.get("ResidentSetSize", 0)) // 1024,
        **dict.fromkeys(("ru_ixrss", "ru_ismrss", "ru_idrss", "ru_isrss", "ru_minflt", "ru_majflt", "ru_nswap"), 0),
        "ru_inblock": read // _BLOCK_BYTES,
        "ru_oublock": written // _BLOCK_BYTES,
        **dict.fromkeys(("ru_msgsnd", "ru_msgrcv", "ru_nsignals", "ru_nvcsw", "ru_nivcsw"), 0),
        "project": _text(run.get("AcctGroup")),
        "department": "defaultdepartment",
        "granted_pe": "parallel" if run.get("JobUniverse") == _PARALLEL else _NONE,
        "slots": run.get("CpusProvisioned", 1),
        "task_number": run["ProcId"] + 1,  # Grid Engine counts tasks from 1
        "cpu": f"{cpu_seconds(run) or 0:.6f}",
        "mem": 0,
        "io": f"{(read + written) / _GIGABYTE:.6f}",
        "category": "-l " + ",".join(traffic) if traffic else _NONE,
        "iow": 0,
        "pe_taskid": _NONE,
        "maxvmem": run.get("MemoryPeakBytes", 0),
        "arid": 0,
        "ar_sub_time": 0,
    }
    return ":".join(map(str, fields.values())) + "\n"
