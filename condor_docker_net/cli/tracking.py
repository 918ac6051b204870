"""Declares and runs `condor_docker_net track` and `orphan`. The flags follow TORQUE's pbs_track."""

import argparse

from .options import AddVerb, complain


def add_verbs(verb: AddVerb) -> None:
    track = verb("track", _track, "charge a job with a command, a running process or a container, and end that with it")
    orphan = verb("orphan", _orphan, "let an adopted process or container go, so that it survives the job")
    for parser in (track, orphan):
        parser.add_argument("-j", "--job", help="such as 12.0 (default: the job that the caller or process is in)")
        parser.add_argument("-a", "--pid", type=int, help="a running process, with its descendants")
        parser.add_argument("--container", metavar="NAME", help="a running container")
    track.add_argument("-b", "--background", action="store_true", help="return as soon as the command is adopted")
    track.add_argument("command", nargs="*", metavar="-- CMD", help="a command to run in the job's namespace")
    orphan.add_argument("process", nargs="?", type=int, metavar="PID", help="the same as -a")


def _track(options: argparse.Namespace) -> int:
    from .. import tracking

    if [options.pid, options.container, options.command or None].count(None) != 2:
        options.usage_error("give one of -a PID, --container NAME and -- CMD")
    if options.background and not options.command:
        options.usage_error("-b needs a command")
    if options.background:
        tracking.start(options.command, options.job, start_new_session=True)
    elif options.command:
        tracking.execute(options.command, options.job)
    elif options.pid is None:
        complain(options, *tracking.track_container(options.container, options.job).notes, kind="note: ")
    else:
        complain(options, *tracking.track_process(options.pid, options.job).notes, kind="note: ")
    return 0


def _orphan(options: argparse.Namespace) -> int:
    from .. import tracking

    if [options.pid, options.process, options.container].count(None) != 2:
        options.usage_error("give one PID or --container NAME")
    if options.container is None:
        outcome = tracking.orphan_process(options.pid or options.process or 0, options.job)
    else:
        outcome = tracking.orphan_container(options.container, options.job)
    complain(options, *outcome.notes, kind="note: ")
    return 0
