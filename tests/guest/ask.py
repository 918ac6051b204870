"""Send the daemon one request, as a hook would, and print the reply: ask.py VERB [ARGUMENT...]"""

import glob
import os
import sys

sys.path += glob.glob("/usr/libexec/condor_docker_net/code/*")
from hooks import client

reply = client.ask(*map(os.fsencode, sys.argv[1:]), patience=30, timeout=300)
print(reply.word.decode(), reply.text)
