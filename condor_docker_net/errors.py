"""The exceptions whose text is shown to users and admins."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """A failure whose text names the operation, the cause and, where there is one, the remedy."""


class BadRequest(Error):
    """The job asked for something impossible. This is the only exception that may put it on hold."""


class CannotServe(Error):
    """The request is valid, but not on this node. The job goes back to idle, whatever DOCKER_NET_ON_FAILURE says."""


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
