PYTHON ?= python3
BIN := .venv/bin
# uv installs vLLM several times faster than pip, and trusts the system's certificates this way.
INSTALL := UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(BIN)/python
# An earlier install has the distribution's old name, and owns the same command.
UNINSTALL_OLD := $(BIN)/uv pip uninstall --quiet --python $(BIN)/python dooly

# Without their bytecode, torch and the engines take several times as long to import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install check test test-postgres lint accuracy check-engine

run: install
	exec $(BIN)/dooly serve $(ARGS)

install: .venv/installed

# A process for each core. A file stays in one, so that its fixtures are made once.
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

check: lint
	$(PYTEST) -m 'not slow' $(ARGS)

test: lint .venv-sglang/installed
	$(PYTEST) $(ARGS)

# These are slow for their arithmetic, as test_vllm_* are for its import, so run on SQLite only.
ARITHMETIC := latency/test_shipped_data selection/test_search validation/test_shipped \
  validation/test_whole_steps

test-postgres: .venv/installed-test .venv-sglang/installed
	$(BIN)/python -m tests.services $(ARITHMETIC:%=--ignore=tests/%.py) -k 'not test_vllm_' $(ARGS)

accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

check-engine: .venv/installed-test
	$(BIN)/python -m tests.releases.check "$(ENGINE)" "$(VERSION)" $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml requirements.txt | $(BIN)/uv
	$(UNINSTALL_OLD)
	$(INSTALL) --editable .
	@echo "Compiling the simulator, once."
	$(BIN)/python -c 'from simulation.core.simulator import warm_up; warm_up(sglang=True)'
	touch $@

.venv/installed-test: pyproject.toml $(filter-out %-sglang.txt,$(wildcard requirements*.txt)) | $(BIN)/uv
	$(UNINSTALL_OLD)
	$(INSTALL) --editable '.[vllm,postgres,test]'
	touch .venv/installed $@

# SGLang needs another transformers than vLLM does, so the tests reach it in a second environment.
SGLANG := sglang==0.5.17 sglang-kernel==0.4.5 flashinfer-python==0.6.15.post1

.venv-sglang/installed: requirements-sglang.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(@D)/bin/python --requirements $<
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(@D)/bin/python --no-deps $(SGLANG)
	touch $@
