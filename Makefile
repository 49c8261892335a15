PYTHON ?= python3
BIN := .venv/bin
TORCH ?= torch==2.13.0
NATIVE := $(wildcard meshd/native/*.c meshd/native/*.h)

.PHONY: run test test-slow lint sanitize arm install-check conda-check soak learn fuzz bench clean

run: .venv/installed  ## Train a group of two
	@$(BIN)/meshd run train -n 2 --steps 20000

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not soak and not learn"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize:  ## The C code under ThreadSanitizer and AddressSanitizer
	CC="$(CC)" bash tests/native/sanitize.sh

arm:  ## The C code, cross-compiled and run under qemu
	bash tests/native/arm.sh

install-check: .venv/installed-dev  ## A wheel and a git URL, each run outside the checkout
	bash tests/install_check.sh

conda-check:  ## conda-forge's Python lacks several system calls that other builds have
	bash tests/conda_check.sh

soak: .venv/installed-dev  ## 1,000 worker kills, 50 daemon kills and 10,000 simulated seeds
	$(BIN)/pytest -m soak -s

learn: .venv/installed-dev  ## Train fit, rans and ppo to their yardsticks
	$(BIN)/pip install --quiet $(TORCH) onnxscript 'gymnasium[mujoco]' onert==0.1.0 circle-schema
	$(BIN)/pytest -m learn -s

fuzz: .venv/installed-dev  ## The parsers under atheris, for SECONDS
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/fuzz.py -max_total_time=$(or $(SECONDS),300) -timeout=5 -rss_limit_mb=1024

bench: .venv/installed-bench  ## Measure beside the peers; ONLY=word picks measures by name
	PYTHONPATH=tests $(BIN)/python tests/benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv build dist meshd.egg-info meshd/native/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "meshd needs Python 3.11 or later: make PYTHON=...")'
	@$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	@echo "Building meshd in .venv" >&2
	@$(BIN)/pip install --quiet --editable .
	@$(BIN)/python -m compileall -q meshd relay programs
	@touch $@

.venv/installed-dev: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q meshd relay programs
	@touch $@ .venv/installed

.venv/installed-bench: .venv/installed-dev
	bash tests/benchmarks/install_open_mpi.sh .venv/openmpi
	$(BIN)/pip install --quiet mpi4py $(TORCH) stable-baselines3
	$(PYTHON) -m venv .venv/nengo
	.venv/nengo/bin/pip install --quiet nengo==4.1.0 nengo-loihi==1.1.0 "numpy==1.26.*" scipy
	@touch $@
