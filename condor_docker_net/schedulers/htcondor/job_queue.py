"""Reads and edits the local schedd's queue through the bindings. Only the courier's process imports this."""

from collections.abc import Sequence
from typing import Any

import htcondor2

from ... import attributes
from ...errors import Error, explained
from ...settings import ads

_REFUSED = (
    "the schedd does not let root edit job ads; the identity that `condor_ping -type schedd -table WRITE` shows "
    "must be in its ALLOW_WRITE and QUEUE_SUPER_USERS"
)


def _schedd() -> Any:
    # As root we would get the administrators' port, which goes before all users and logs each command.
    htcondor2.param["SCHEDD_SUPER_ADDRESS_FILE"] = ""
    return htcondor2.Schedd()  # found anew each time, since a restarted schedd has another address


def query(constraint: str, names: list[str], limit: int = -1) -> list[dict[str, Any]]:
    """Return the attributes with these names that are plain values, for each matching job."""
    with explained("cannot query the schedd", also=htcondor2.HTCondorException):
        found = _schedd().query(constraint, names, limit=limit)
    return [{name: value for name in names if (value := ads.scalar(ad, name)) is not None} for ad in found]


def edit(edits: Sequence[tuple[str, str, str]]) -> None:
    """Make edits, each of a job id or a constraint, a name and a value. One that finds no job is no error."""
    with explained("cannot find the schedd", also=htcondor2.HTCondorException):
        schedd = _schedd()
    for jobs, name, value in edits:
        try:
            # The schedd need not wait for its disk: if a crash loses an edit, we make it again.
            schedd.edit(jobs, name, value, htcondor2.TransactionFlag.NonDurable)
        except htcondor2.HTCondorException as error:
            if "connect" in str(error):
                raise Error(f"cannot edit job ads: {error}") from None


def survey() -> int:
    """Return the number of jobs in the queue. Raises an Error if we may not edit them.

    A refused edit looks like one that found no job, so this sets an attribute of some job to the value that it has.
    """
    mark = attributes.ACCESS_POINT_MARK
    with explained("cannot query the schedd", also=htcondor2.HTCondorException):
        schedd = _schedd()
        (summary,) = schedd.query("true", ["ProcId"], opts=htcondor2.QueryOpt.SummaryOnly)
    for job in query(f"{mark} =?= 1 && JobStatus == 2", ["ClusterId", "ProcId"], limit=1):
        try:
            schedd.edit("{ClusterId}.{ProcId}".format(**job), mark, "1", htcondor2.TransactionFlag.NonDurable)
        except htcondor2.HTCondorException:
            if query("ClusterId == {ClusterId} && ProcId == {ProcId} && JobStatus == 2".format(**job), ["ProcId"]):
                raise Error(_REFUSED) from None
    return int(summary["AllusersJobs"])
