"""Send the daemon one request, as a hook would, and print the reply: ask.py VERB [ARGUMENT...]"""

import os
import sys

sys.path.append("/usr/libexec/condor_docker_net")
from hooks import client

reply = client.ask(*map(os.fsencode, sys.argv[1:]), patience=30, timeout=300)
print(reply.word.decode(), reply.text)
