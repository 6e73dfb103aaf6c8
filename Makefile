# Every target sets up .venv first. Choose the interpreter with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
VENV ?= .venv
PINS ?= constraints.txt
BIN = $(VENV)/bin
# Byte-compiling every installed file takes longer than the install, and few of them are ever imported.
# Python caches those that are, if it is allowed to.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(BIN)/python -m pip install --quiet --no-compile $(if $(PINS),--constraint $(PINS))

# For the tests. BenchMARL's pins would move TorchRL, and the pygame of the others would overwrite pygame-ce.
WITHOUT_DEPENDENCIES = benchmarl momaland overcooked-ai

GL_PACKAGES = libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglu1-mesa

.PHONY: demo check test lint pytest standin bench table docs pins opengl

demo: $(VENV)/.demo  ## Train MAPPO on VMAS navigation; more flags go in ARGS="..."
	$(BIN)/marl-envs train mappo --video $(ARGS)

check:  ## Lint, type-check and run the quick tests
	@$(MAKE) --no-print-directory test ARGS="-m 'not slow' $(ARGS)"

test:  ## Lint, type-check and run every test, side by side
	@$(MAKE) --no-print-directory --jobs 3 lint pytest $(if $(STANDIN),standin)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy

pytest: $(VENV)/.dev opengl
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# STANDIN is a launcher that gives a CPU build of torch a simulated `cuda` device.
standin: $(VENV)/.dev opengl
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.version.cuda)' || \
	  OMP_NUM_THREADS=1 $(STANDIN) $(BIN)/python -m pytest --quiet -m cuda $$(grep -rl --include '*.py' mark.cuda tests)

bench: $(VENV)/.dev  ## Measure every speed and learning goal, or those named in ARGS="..."
	$(BIN)/python -m benchmarks $(ARGS)

table: $(VENV)/.dev  ## Rewrite docs/games.md from the code
	$(BIN)/python -m benchmarks.games_table

docs: $(VENV)/.docs  ## Build the manual into site/; `.venv/bin/mkdocs serve` shows it with search
	$(BIN)/mkdocs build

pins: $(VENV)/.dev  ## Pin the versions now in the virtual environment
	{ echo "# The versions that the tests ran against. Made by \`make pins\`."; \
	  $(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip | sed 's/+[a-z0-9.]*$$//'; } > constraints.txt

# The tests render VMAS, which needs OpenGL. Only root can install it; anyone else is told by the test that fails.
opengl:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(GL_PACKAGES) >/dev/null 2>&1; then \
	  apt-get update -qq && apt-get install -y -qq $(GL_PACKAGES); fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) --editable ".[vmas,pettingzoo,video]"
	touch $@

$(VENV)/.docs: pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) --editable ".[docs]"
	touch $@

$(VENV)/.dev: pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps $(WITHOUT_DEPENDENCIES)
	touch $@ $(VENV)/.demo $(VENV)/.docs
