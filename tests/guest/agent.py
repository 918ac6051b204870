"""Runs one shell script for each line of JSON, so that tests need not enter the sandbox anew for each."""

import json
import subprocess
import sys
import tempfile

for line in sys.stdin:
    script, stdin = json.loads(line)
    # Files, not pipes, which a process left in the background would hold open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            status = subprocess.run(
                ["sh", "-ec", script], input=stdin.encode("latin-1"), stdout=out, stderr=err, timeout=600
            ).returncode
        except subprocess.TimeoutExpired:
            status = 124
        out.seek(0)
        err.seek(0)
        print(json.dumps([status, *(file.read().decode(errors="surrogateescape") for file in (out, err))]), flush=True)
