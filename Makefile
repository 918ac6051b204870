# demo and the test targets need root, and install what they lack with apt and pip.

VENV := .venv
PYTEST := $(VENV)/bin/pytest
SOAK_SEED := 1
SOAK_JOBS := 300
APT_INSTALL := apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends

.PHONY: help demo test test-all test-faults test-vm test-vm-all soak lint docs clean
.PHONY: bench benchmark-accounting
.PHONY: packages test-packages
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: | python  ## run a vanilla and a Docker job on a throwaway pool
	sandbox/demo

test: lint  ## lint, unit tests, most pool tests on HTCondor 25, and the totals on 23
	@command -v git >/dev/null || { $(APT_INSTALL) git; }
	$(PYTEST) -m "not faults and not slow"
	$(PYTEST) tests/pool --pool 23 -m smoke

test-all: lint  ## all that needs no virtual machine
	@command -v git >/dev/null || { $(APT_INSTALL) git; }
	$(PYTEST)
	$(PYTEST) tests/pool --pool 23 -m core

test-faults: $(VENV)/ready  ## crashes and outages on HTCondor 25, with a short fault run
	$(PYTEST) tests/pool -m faults

test-vm: $(VENV)/ready  ## a short run under systemd and cgroup v2
	$(PYTEST) tests/pool --pool vm -m smoke

test-vm-all: $(VENV)/ready  ## the main path there, and all that only the virtual machine can show
	$(PYTEST) tests/pool --pool vm -m "core or vm"

test-packages: packages  ## the .deb in the virtual machine, the RPM as far as Debian can, and the Vagrantfile
	@command -v vagrant >/dev/null || { $(APT_INSTALL) vagrant; }
	$(PYTEST) tests/shipping -m packages

packages: $(VENV)/ready  ## a wheel, a .deb and an RPM, in dist/
	@command -v rpmbuild >/dev/null || { $(APT_INSTALL) rpm; }
	rm -rf dist
	$(VENV)/bin/python packaging/make_packages.py dist

soak: $(VENV)/ready  ## the fault run over 300 jobs
	$(PYTEST) tests/pool/test_soak.py -s --soak-jobs $(SOAK_JOBS) --soak-seed $(SOAK_SEED)

bench: | python  ## what the plugin costs, beside its peers; PARTS="path burst" runs only those
	python3 benchmarks/overhead.py $(PARTS)

benchmark-accounting: $(VENV)/ready  ## condor_qacct on a ledger of a million runs
	$(VENV)/bin/python benchmarks/accounting.py

lint: $(VENV)/ready  ## ruff on everything, strict mypy on the source
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/ready  ## rewrite config.d/ and the docs' tables from their declarations
	$(VENV)/bin/python docs/generate.py

clean:  ## take the pool down and remove the development environment
	sandbox/pool down
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(VENV)/ready: pyproject.toml | python
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

.PHONY: python
python:
	@python3 -c 'import ensurepip' 2>/dev/null || { apt-get update && \
	    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv ca-certificates; }
