# demo and the test targets need root, and install what they lack with apt and pip.

VENV := .venv
PYTEST := $(VENV)/bin/pytest
SOAK_SEED := 1
SOAK_JOBS := 300
POOLS := 5
CONDOR := 25
SIDE_BY_SIDE = $(PYTEST) --numprocesses $(POOLS)
# `test` runs these and `test-rest` all others, so that no test can be left out.
MAIN_PATH := core and not slow

# The sandbox takes the same lock, since apt fails when another apt is at work.
apt_install = DEBIAN_FRONTEND=noninteractive flock /run/condor_docker_net-sandbox-apt.lock \
    sh -c 'apt-get update && apt-get install --yes --no-install-recommends $(1)'

.PHONY: help demo demo-gridengine test-gridengine test test-unit test-rest test-23 test-node-mode test-all test-real-time test-rates test-faults test-vm test-vm-all soak lint docs clean
.PHONY: bench benchmark-accounting benchmark-pool
.PHONY: packages test-packages test-platforms test-vagrant
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: | python  ## run a vanilla and a Docker job on a throwaway pool
	sandbox/demo

demo-gridengine: | python  ## a job with a container on Grid Engine: stock's bill beside ours
	sandbox/demo-gridengine

test: | python  ## lint, the unit tests, and the main path on HTCondor 25
	sandbox/pool build & $(MAKE) lint test-unit; status=$$?; wait $$! && exit $$status
	$(SIDE_BY_SIDE) -m "not unit and ($(MAIN_PATH))"

test-unit: $(VENV)/ready  ## all that needs no pool, and no root
	$(PYTEST) -m unit

test-rest: packages  ## all on HTCondor 25 that `test` leaves out, and Grid Engine
	@command -v git >/dev/null || $(call apt_install,git)
	@command -v vagrant >/dev/null || $(call apt_install,vagrant)
	$(SIDE_BY_SIDE) -m "not unit and not ($(MAIN_PATH))"

test-23: $(VENV)/ready  ## the main path on HTCondor 23, and two hosts at default intervals
	$(SIDE_BY_SIDE) --pool=23 -m "core or route"

test-node-mode: $(VENV)/ready  ## totals, policy, recovery and the fault run again, with vanilla jobs in node mode
	$(SIDE_BY_SIDE) --mode=node $(addprefix tests/pool/test_,totals.py policy.py recovery.py soak.py)

test-gridengine: $(VENV)/ready  ## only the tests on Grid Engine; POOL=vm runs their main path under systemd
	$(if $(POOL),$(PYTEST) --pool=$(POOL) -m "gridengine and core",$(SIDE_BY_SIDE) -m gridengine)

test-all: test test-rest test-23 test-node-mode  ## all that needs no virtual machine

test-real-time: $(VENV)/ready  ## the outages and mixed versions at default intervals, with a cut of an hour; CONDOR=23
	$(PYTEST) --numprocesses 9 --real-time --pool=$(CONDOR) tests/shipping/test_outages.py tests/shipping/test_mixed_versions.py

test-rates: $(VENV)/ready  ## fair shares and a pool-wide total behind 100 Mb/s, at default intervals; needs a quiet machine
	$(PYTEST) --rates --pool=$(CONDOR) -m rates -s

test-faults: $(VENV)/ready  ## only the crashes and outages, with a short fault run
	$(SIDE_BY_SIDE) -m faults

test-vm: $(VENV)/ready  ## a short run under systemd and cgroup v2
	$(PYTEST) tests/pool --pool=vm -m smoke

test-vm-all: packages  ## the main path there, and all that only the virtual machine can show
	$(PYTEST) --pool=vm -m "core or smoke or vm"

test-platforms: packages  ## the main path on each variant of that machine, and the RPM under dnf; takes hours
	$(PYTEST) --pool=like-el -m "platforms or like_el or ($(MAIN_PATH))" tests/pool $(addprefix tests/shipping/test_,packages.py ansible_role.py)
	$(PYTEST) --pool=like-ubuntu -m "platforms or ($(MAIN_PATH))" tests/pool

test-vagrant: $(VENV)/ready  ## `vagrant up` on three emulated hosts, and two jobs there
	$(PYTEST) --vagrant -m vagrant

test-packages: packages  ## only the .deb in the virtual machine, the RPM, and the Vagrantfile
	@command -v vagrant >/dev/null || $(call apt_install,vagrant)
	$(PYTEST) --pool=vm -m packages

packages: $(VENV)/ready  ## a wheel, a .deb and an RPM, in dist/
	@command -v rpmbuild >/dev/null || $(call apt_install,rpm)
	rm -rf dist
	$(VENV)/bin/python packaging/make_packages.py dist

soak: $(VENV)/ready  ## the fault run over 300 jobs
	$(PYTEST) tests/pool/test_soak.py -s --soak-jobs $(SOAK_JOBS) --soak-seed $(SOAK_SEED)

bench: | python  ## what the plugin costs, beside its peers; PARTS="path burst" runs only those
	python3 benchmarks/overhead.py $(PARTS)

benchmark-accounting: $(VENV)/ready  ## condor_qacct on a ledger of a million runs
	$(VENV)/bin/python benchmarks/accounting.py

benchmark-pool: | python  ## what 200 nodes and 20,000 jobs cost a collector and a schedd
	benchmarks/large_pool

lint: $(VENV)/ready  ## ruff on everything, strict mypy on the source
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/ready  ## rewrite config.d/ and the docs' tables from their declarations
	$(VENV)/bin/python docs/generate.py

clean:  ## take the pool down and remove the development environment
	sandbox/pool down
	rm -rf $(VENV) .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(VENV)/ready: pyproject.toml | python compiler
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

.PHONY: python compiler
compiler:
	@test -f "$$(cc -print-file-name=libc.a 2>/dev/null)" || $(call apt_install,gcc libc6-dev)

python:
	@python3 -c 'import ensurepip' 2>/dev/null || $(call apt_install,python3-venv ca-certificates)
