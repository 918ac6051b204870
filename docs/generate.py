"""Rewrites config.d/ and the tables in the docs from the declarations in the code. Run it with `make docs`."""

import re
from collections.abc import Iterable
from pathlib import Path

from condor_docker_net import attributes
from condor_docker_net.install import dropins
from condor_docker_net.settings import knobs

TOP = Path(__file__).resolve().parents[1]
PACKAGED = "/usr/lib/condor_docker_net/bin/condor_docker_net"  # where the .deb and the RPM have the program


def _with_table(page: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> tuple[Path, str]:
    table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))
    return _with(page, table)


def _with_example(page: str, language: str, example: str) -> tuple[Path, str]:
    return _with(page, f"```{language}\n{(TOP / 'examples' / example).read_text()}```\n")


def _with(page: str, text: str) -> tuple[Path, str]:
    path = TOP / "docs" / page
    between_marks = r"(?s)(?<=<!-- made by generate.py -->\n).*?(?=<!-- end -->)"
    return path, re.sub(between_marks, lambda _: text, path.read_text())


def files() -> dict[Path, str]:
    def rows(entries: Iterable[attributes.Attribute]) -> list[tuple[str, ...]]:
        return [(f"`{entry.name}`", entry.unit, entry.help) for entry in entries]

    sums = [(f"`{name}`", "bytes", f"`{total.name}` over all runs") for name, total in attributes.CUMULATIVE.items()]
    job = [
        *rows(attributes.TOTALS),
        *sums,
        *rows(attributes.FACTS),
        *rows(attributes.DETAILS),
        *rows(attributes.MIRRORS),
    ]
    settings = [(f"`{k.name}`", f"`{k.default}`" if k.default else "none", k.help) for k in knobs.KNOBS.values()]
    return dict(
        [
            (TOP / "config.d" / dropins.EP_NAME, dropins.execute_point()),
            (TOP / "config.d" / dropins.AP_NAME, dropins.access_point(PACKAGED)),
            _with_table("attributes.md", ("attribute", "unit", "meaning"), job),
            _with_example("hooks.md", "sh", "hooks/finish.d/50-bill"),
            _with_example("devices.md", "python", "fpga_plugin/fpga_plugin.py"),
            _with_table("slots.md", ("attribute", "unit", "meaning"), rows(attributes.SLOT)),
            _with_table("knobs.md", ("knob", "default", "meaning"), settings),
        ]
    )


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
