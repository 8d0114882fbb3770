# Every target makes its own environment; PYTHON picks the interpreter (3.11 or later).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install run flower benchmarks docs test test-all lint test-oldest test-newest test-floors check-wheel test-slurm

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(PYTHON) is not Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	"$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements.txt -e .
	touch $@

run: install
	$(BIN)/fedjax-unlearn run $(FLAGS)

# A real SuperLink and ten SuperNodes with PyTorch clients, in an environment of their own.
flower: .venv-flower/.installed
	.venv-flower/bin/python -m examples.flower.demo

.venv-flower/.installed: requirements.txt pyproject.toml
	"$(PYTHON)" -m venv .venv-flower
	grep -v ^mpmath requirements.txt > .venv-flower/pins.txt  # PyTorch needs an older one.
	.venv-flower/bin/python -m pip install --quiet -c .venv-flower/pins.txt -e ".[flower]" torch==2.13.0
	touch $@

# All the benchmarks of speed, on whatever device JAX finds. DATA has the folders mnist and qmnist;
# PFL and FEDJAX name a Python that has that peer.
benchmarks: install
	$(BIN)/python -m experiments.benchmark_rounds --data_dir="$(DATA)/mnist" --pfl="$(PFL)" --fedjax="$(FEDJAX)"
	$(BIN)/python -m experiments.benchmark_request --data_dir="$(DATA)"
	$(BIN)/python -m experiments.benchmark_request --data_dir="$(DATA)" --silos
	$(BIN)/python -m experiments.benchmark_ogd --data_dir="$(DATA)/mnist" --part=speed
	$(BIN)/python -m experiments.recorder --data_dir="$(DATA)/mnist" --parts=cost
	$(BIN)/python -m experiments.benchmark_start
	$(BIN)/python docs/plots.py

# The manual, as a site in build/docs. Any warning, such as a broken link, is an error.
docs: install
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --doctree-dir build/docs/.doctrees docs build/docs
	@echo "Open build/docs/index.html"

# Without the tests that are marked slow.
MARKS ?= not slow

test: install
	@$(BIN)/python -c 'import sys, jax; print("Python", sys.version.split()[0], "and JAX", jax.__version__)'
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile -m "$(MARKS)" $(FLAGS)

test-all:
	$(MAKE) test MARKS=

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --explicit-package-bases fedjax_unlearn launch experiments examples
	$(BIN)/lint-imports

# requirements.txt gives Python 3.11 the oldest supported JAX, and later Pythons the newest.
test-oldest:
	python=$$(.ci/find-python 3.11) && $(MAKE) test-all VENV=.venv-oldest PYTHON="$$python"

test-newest:
	python=$$(.ci/find-python 3.12 3.13 3.14) && $(MAKE) test-all VENV=.venv-newest PYTHON="$$python"

# The lowest versions that pyproject.toml allows, on tests that use every dependency.
test-floors:
	python=$$(.ci/find-python 3.11) && .ci/test-floors "$$python"

# Installs the last commit as a user would, and runs it outside the checkout.
check-wheel:
	.ci/check-wheel "$(PYTHON)"

# Needs root, and Debian's munge, slurmctld, slurmd, slurm-client and iproute2.
test-slurm: install
	.ci/loopback-only $(BIN)/python -m pytest -q tests/launch/real_slurm.py $(FLAGS)
