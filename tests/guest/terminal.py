"""Runs a command in a terminal until it has shown a text, then types keys: terminal.py COLUMNS TEXT KEYS CMD..."""

import os
import pty
import select
import sys
import termios

columns, awaited, keys, *command = sys.argv[1:]
pid, terminal = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (24, int(columns)))
    os.execvpe(command[0], command, os.environ | {"TERM": "xterm", "LANG": "C.UTF-8"})
shown = b""
try:
    while select.select([terminal], [], [], 60)[0] and (data := os.read(terminal, 1 << 16)):
        shown += data
        if keys and awaited.encode() in shown:
            os.write(terminal, keys.encode())
            keys = ""
except OSError:  # the command has closed its end
    pass
os.close(terminal)
sys.stdout.buffer.write(shown)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
