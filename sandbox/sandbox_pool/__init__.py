"""The code behind `sandbox/pool`. It runs on the machine; `sandbox/guest` runs inside the pool."""
