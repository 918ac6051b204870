"""Declares and parses the options that several commands share."""

import argparse
import contextlib
import re
import sys
import time
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address

from . import dates, table

Command = Callable[[argparse.Namespace], int]
AddVerb = Callable[[str, Command, str], argparse.ArgumentParser]  # takes the name, what runs it, and a summary

_DAY = 86400
_MAX_NUMBER = 10**7


def complain(options: argparse.Namespace, *messages: str, kind: str = "") -> None:
    for message in messages:
        print(f"condor_docker_net {options.verb}: {kind}{table.text(message)}", file=sys.stderr)


def time_option(text: str, parse: Callable[[str], dates.Span] = dates.parse) -> dates.Span:
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def past_time_option(text: str) -> dates.Span:
    return time_option(text, dates.parse_past)


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) <= _MAX_NUMBER:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {_MAX_NUMBER:,}")


def add_period(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument("-b", "--begin", type=time_option, metavar="TIME", help="runs that ended from TIME on")
    parser.add_argument(
        "-e", "--end", type=time_option, metavar="TIME", help="runs that ended up to TIME; a day or month is included"
    )
    parser.add_argument("-d", "--days", type=positive, help="the last DAYS days, or as many from -b or up to -e")


def period(options: argparse.Namespace) -> tuple[float | None, float | None]:
    """Return the begin and end that -b, -e and -d select, or exit if they contradict each other."""
    begin = options.begin and options.begin.begin
    end = options.end and (options.end.end if options.end.is_whole else options.end.begin)
    if options.days:
        if options.begin and options.end:
            options.usage_error("give at most two of -b, -e and -d")
        if options.begin:
            end = begin + options.days * _DAY
        else:
            begin = (end or time.time()) - options.days * _DAY
    if begin is not None and end is not None and begin >= end:
        options.usage_error("the period is empty: -b must be earlier than -e")
    return begin, end


def port_option(text: str) -> int:
    match = re.fullmatch(r"(?i):?([0-9]{1,5})(?:/(?:tcp|udp))?", text.strip())
    if not match or not 0 < int(match[1]) < 1 << 16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(match[1])


def place_option(text: str) -> tuple[str, int | None]:
    """Parse an address, a network, a host or a traffic class, with or without :PORT."""
    name, port = _with_port(text)
    if not re.fullmatch(r"[\w.:/-]+", name):
        raise argparse.ArgumentTypeError(f"{text!r} is not an address, a network, a host or a traffic class")
    return name, port


def names_option(*choices: str) -> Callable[[str], list[str]]:
    """Return a parser for a list of these words, in any case, separated by commas or spaces."""

    def parse(text: str) -> list[str]:
        words = [word if word in choices else word.removesuffix("s") for word in re.findall(r"[^\s,]+", text.lower())]
        if not words or not set(words) <= set(choices):
            raise argparse.ArgumentTypeError(f"expected any of {', '.join(choices)}, not {text!r}")
        return words

    return parse


def class_option(text: str) -> str:
    if not re.fullmatch(r"\w{1,64}", name := text.strip().lower(), re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a traffic class")
    return name


def _with_port(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"\[(.*)\](?::(.*))?|([^:]*|.*/\d+):([^:]*)", text.strip())
    host, port = (match[1] or match[3], match[2] or match[4]) if match else (text.strip(), None)
    return host or "", port_option(port) if port else None


def address_option(text: str) -> tuple[IPv4Address | IPv6Address, int | None]:
    """Parse ADDRESS or ADDRESS:PORT. A host name is refused, because it may have meant another address then."""
    host, port = _with_port(text)
    try:
        address = ip_address(host)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IPv4 or IPv6 address") from None
    return getattr(address, "ipv4_mapped", None) or address, port
