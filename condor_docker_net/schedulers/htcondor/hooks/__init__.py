"""What happens when HTCondor runs one of our hooks. Each hook has a plan, which returns the launcher's next steps.

The daemon runs the plans. While it is away the stand-in runs them, so they use only the standard library.
"""
