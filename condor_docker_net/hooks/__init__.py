"""What HTCondor executes. `setup` copies this package out on its own, so it imports nothing else of ours.

Each import here is paid for by every job: keep to built-in modules on the usual path. Even `os` costs a fifth
of Python's own start, so these use `posix`, which is behind it.
"""
