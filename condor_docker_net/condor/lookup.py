"""One knob, for a command that cannot wait the third of a second that the whole configuration takes."""

from pathlib import Path

from ..errors import Error
from ..system import run_program


def path(knob: str, default: Path) -> Path:
    """The default serves also where there is no HTCondor."""
    try:
        text = run_program("condor_config_val", knob)
    except Error as error:
        if "Not defined" in str(error) or "is not installed" in str(error):
            return default
        raise Error(f"cannot read {knob}: {error}") from None
    return Path(bare) if (bare := text.strip().strip("\"'").strip()) else default
