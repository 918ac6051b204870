"""Parses the cgroup statistics files, skipping unknown keys."""

from ..values import Usage

_V2_KEYS = {"rbytes": "read_bytes", "wbytes": "write_bytes", "rios": "reads", "wios": "writes"}
NO_IO = Usage(read_bytes=0, write_bytes=0, reads=0, writes=0)


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit()


def parse_io_stat(text: str) -> dict[str, Usage]:
    """Parse v2's io.stat (Linux 4.5) by device. Some kernels print a device without figures on the next one's line."""
    figures: dict[str, dict[str, int]] = {}
    device = ""
    for word in text.split():
        key, equals, value = word.partition("=")
        if not equals:
            device = word
        elif key in _V2_KEYS and _is_count(value):
            figures.setdefault(device, {})[_V2_KEYS[key]] = int(value)
    return {device: Usage(**values) for device, values in figures.items()}


def parse_blkio(service_bytes: str, serviced: str) -> dict[str, Usage]:
    """Parse v1's blkio.throttle.io_service_bytes_recursive and io_serviced_recursive (Linux 4.16) by device."""
    figures: dict[str, dict[str, int]] = {}
    for text, fields in (
        (service_bytes, {"Read": "read_bytes", "Write": "write_bytes"}),
        (serviced, {"Read": "reads", "Write": "writes"}),
    ):
        for words in map(str.split, text.splitlines()):
            if len(words) == 3 and words[1] in fields and _is_count(words[2]):
                figures.setdefault(words[0], {})[fields[words[1]]] = int(words[2])
    return {device: Usage(**values) for device, values in figures.items()}


def parse_keyed(text: str, beginnings: tuple[str, ...] = ("",)) -> dict[str, int]:
    """Parse a file of "key value" lines such as memory.stat, keeping the keys that start with one of `beginnings`."""
    lines = [line.split() for line in text.splitlines() if line.startswith(beginnings)]
    return {words[0]: int(words[1]) for words in lines if len(words) == 2 and _is_count(words[1])}
