"""The steps that the launcher can perform.

The launcher performs a reply's steps in order, and then asks again with all the facts that it has. Its first facts
are `role` and `first`, its first argument. A step that fails ends the reply, and adds the facts `step`, `object`,
`errno` and `stage` = failed.

    note NAME VALUE           add a fact; of two with one name, the later counts
    wait TIMEOUT PATIENCE     the seconds to wait for a silent daemon and for an absent one, before the stand-in
    read VARIABLE             add the file that the variable names as a fact; `stdin` reads the standard input
    getenv PREFIX             add the first entry of the environment that begins so, as a fact `env`
    take-arguments            turn the launcher's own arguments into facts `argument`
    putenv ENTRY, unsetenv NAME
    input TEXT                replace the standard input
    print DESCRIPTOR TEXT
    run WORD...               run a program, and add the facts `output` and `status`
    trial PROGRAM             fail if the kernel would not execute the program; none of it runs
    offer                     make user and network namespaces in a child, which offers them to the daemon
    setns INDEX KIND          enter the namespace of one of the reply's descriptors
    unshare KINDS, mount TYPE TARGET FLAGS, unmount TARGET
    attach SOURCE TARGET READ_ONLY   a bind mount
    write PATH TEXT
    try COUNT                 if one of the next COUNT steps fails, skip the rest of them and carry on
    escalate WORD...          become the copy of the launcher that has a capability, which then executes the words
    exec WORD...
    sleep SECONDS, exit STATUS

`run`, `escalate` and `exec` put the launcher's own arguments after their words.
"""

import os

Step = list[bytes]

WHILE_HOOKS_RUN = 24 * 3600  # the daemon bounds the admin's hooks, so the launcher need not


def step(*words: bytes | str | int) -> Step:
    return [b"%d" % word if isinstance(word, int) else os.fsencode(word) for word in words]


def optional(*steps: Step) -> list[Step]:
    return [step("try", len(steps)), *steps]


def complain(text: str) -> Step:
    return step("print", 2, f"condor_docker_net: {text}\n")


def be_patient(timeout: int, patience: int) -> list[Step]:
    return [step("wait", timeout, patience), step("note", "patient", "yes")]
