"""The failures that we explain to people."""


class Error(Exception):
    """A failure whose text names the operation, the cause and, where there is one, the remedy."""


class BadRequest(Error):
    """The job itself asked for something impossible; the only failure that may hold it."""


class CannotServe(Error):
    """The job's request is sound, but for another node. It goes back to idle, whatever DOCKER_NET_ON_FAILURE says."""
