"""The man pages, from the parsers and from the declarations of knobs and attributes."""

import argparse
import re
from collections.abc import Iterable

from argparse_manpage.manpage import Manpage

from condor_docker_net import __version__, attributes
from condor_docker_net.cli import main, qacct
from condor_docker_net.settings import knobs

_MANUAL = "condor_docker_net"
_PAGES = {"condor_docker_net": 8, "condor_qacct": 1, "condor_docker_net-knobs": 5, "condor_docker_net-attributes": 7}


def pages(date: str) -> dict[str, str]:
    """By file name."""
    texts = (
        _command(main.parser(), "a network namespace and exact totals for every HTCondor job", date),
        _command(qacct.parser(), "show what finished HTCondor jobs used", date),
        _knobs(date),
        _attributes(date),
    )
    return {f"{name}.{_PAGES[name]}": text + _see_also(name) for name, text in zip(_PAGES, texts, strict=True)}


def _command(parser: argparse.ArgumentParser, summary: str, date: str) -> str:
    page = Manpage(parser)
    page.section, page.description, page.date = _PAGES[parser.prog], summary, date
    page.source, page.manual = f"{_MANUAL} {__version__}", _MANUAL
    title, _, rest = str(page).partition("\n")
    return "\n".join([title.replace("\\-", "-"), rest.rstrip(), ""])  # man cannot parse an escaped date


def _knobs(date: str) -> str:
    about = (
        "These are HTCondor knobs: set them in a file of your own in `LOCAL_CONFIG_DIR`, and run `condor_reconfig`. "
        'Those marked "by job" may be ClassAd expressions over the slot ad (`MY`) and the job ad (`TARGET`).'
    )
    entries = [(knob.name, knob.default and f"default: {knob.default}", knob.help) for knob in knobs.KNOBS.values()]
    return _head("condor_docker_net-knobs", "the plugin's settings", about, date) + _section("KNOBS", entries)


def _attributes(date: str) -> str:
    def entries(
        table: Iterable[attributes.Attribute],
    ) -> list[tuple[str, str, str]]:
        return [(entry.name, entry.unit, entry.help) for entry in table]

    about = "Totals are for the current or last run, from the job's point of view. What was not measured is undefined."
    sums = [(name, total.unit, f"`{total.name}` over all runs") for name, total in attributes.CUMULATIVE.items()]
    return (
        _head("condor_docker_net-attributes", "what the plugin puts into ads", about, date)
        + _section("JOB AD", [*entries(attributes.TOTALS), *sums, *entries(attributes.FACTS)])
        + _section("JOB AD, FOR SOME RUNS", entries(attributes.DETAILS))
        + _section("HTCONDOR'S OWN", entries(attributes.MIRRORS))
        + _section("SLOT AD", entries(attributes.SLOT))
    )


def _head(name: str, summary: str, about: str, date: str) -> str:
    title = f'.TH {name.upper()} {_PAGES[name]} {date} "{_MANUAL} {__version__}" "{_MANUAL}"'
    return f"{title}\n.SH NAME\n{name} \\- {summary}\n.SH DESCRIPTION\n{_roff(about)}\n"


def _section(title: str, entries: Iterable[tuple[str, str, str]]) -> str:
    paragraphs = (_roff(f"`{name}`" + f" ({note})" * bool(note)) + "\n" + _roff(text) for name, note, text in entries)
    return f'.SH "{title}"\n' + "".join(f".TP\n{paragraph}\n" for paragraph in paragraphs)


def _see_also(page: str) -> str:
    return ".SH SEE ALSO\n" + ",\n".join(f".BR {name} ({_PAGES[name]})" for name in _PAGES if name != page) + "\n"


def _roff(text: str) -> str:
    """One line, with `code` in bold."""
    return "\\&" + re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text.replace("\\", "\\e").replace("-", "\\-"))
