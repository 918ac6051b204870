"""What HTCondor executes. `setup` copies this package out on its own, so it imports nothing else of ours.

Each import here is paid for by every job: keep to `os`, `sys` and built-in modules on the usual path.
"""
