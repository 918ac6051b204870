"""The exceptions whose text is shown to users and admins."""

import contextlib
from collections.abc import Iterator
from enum import IntEnum


class Hold(IntEnum):
    """Why we hold a job. These are its HoldReasonSubCode, and so must stay below 300 and never change."""

    MALFORMED_REQUEST = 101
    QUOTA_USED = 102
    REFUSED_BY_HOOK = 103
    FAILED_STARTS = 104
    UNEXECUTABLE = 105
    AD_TOO_LARGE = 106
    ESCAPES_POLICY = 107
    MALFORMED_BANDWIDTH = 108
    MALFORMED_VLAN = 109
    TRANSFER_REFUSED = 110


class Error(Exception):
    """A failure whose text names the operation, the cause and, where there is one, the remedy."""


class BadRequest(Error):
    """The job asked for something impossible. This is the only exception that may put it on hold."""

    def __init__(self, text: str, code: Hold = Hold.MALFORMED_REQUEST) -> None:
        super().__init__(text)
        self.code = code


class CannotServe(Error):
    """The request is valid, but not on this node. The job goes back to idle, whatever DOCKER_NET_ON_FAILURE says."""


class BadPolicy(CannotServe):
    """One of the admin's knobs gives nonsense for the job. That counts against the node, and never holds the job."""


def cause_of(error: Exception) -> str:
    """Return an error's text, without the number that an OSError has."""
    return getattr(error, "strerror", None) or str(error)


@contextlib.contextmanager
def explained(failure: str, path: object = None, also: type[Exception] = OSError) -> Iterator[None]:
    """Turn an OSError, and one of the class `also`, into "FAILURE: cause". With `path`, name the file at fault."""
    try:
        yield
    except (OSError, also) as error:
        place = f" {getattr(error, 'filename', None) or path}" if path else ""
        raise Error(f"{failure}{place}: {cause_of(error)}") from None
