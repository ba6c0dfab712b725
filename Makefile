# Every target builds the environment that it needs. Choose the interpreter with PYTHON=python3.12,
# and pass arguments to pytest with ARGS='tests/diff -x'.
PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
DEEPSPEED_VENV ?= .venv-deepspeed
LIBRARIES_VENV ?= .venv-libraries
CORPUS_VENV ?= .venv-corpus
# The demo needs none of the development tools, but uses their environment where there is one.
DEMO_VENV ?= $(if $(wildcard $(VENV)/.installed),$(VENV),.venv-demo)
# `make gpu` installs nothing. It uses .venv if there is one, unless you choose PYTHON.
GPU_PYTHON := $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/bin/python)),$(PYTHON))

LIBRARIES := bitsandbytes==0.51.0 mlflow-skinny==3.19.0 torchao==0.18.0 wandb==0.32.0
# A CUDA build of torch brings its own. With a CPU build, the kernels' tests need one.
TRITON := 'triton>=3.6,<3.9; sys_platform == "linux"'

# Packages are installed uncompiled, and the tests start hundreds of Pythons that import them.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := -m pytest -p tests.workers --numprocesses 2 --dist loadgroup

.PHONY: help install test test-quick demo lint format bench gpu docs pins
.PHONY: test-oldest test-deepspeed test-libraries corpus fuzz

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-16s %s\n", $$1, $$2}'

install: $(VENV)/.installed ## Build .venv with the pinned versions

test: install ## Run the tests
	$(VENV)/bin/python $(PYTEST) $(ARGS)

test-quick: install ## Run the tests that need no ranks, browser, compiler or download
	$(VENV)/bin/python $(PYTEST) --quick $(ARGS)

demo: $(DEMO_VENV)/.installed ## Train a small model in good health, then with a bug
	@$(DEMO_VENV)/bin/python examples/demo.py

lint: install ## Check style, types and the direction of imports
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

format: install ## Sort imports and format the code
	$(VENV)/bin/ruff check --select I --fix .
	$(VENV)/bin/ruff format .

bench: install ## Run the benchmarks, best on an idle machine
	$(VENV)/bin/python benchmarks/diff.py
	$(VENV)/bin/python benchmarks/files.py
	$(VENV)/bin/python benchmarks/live.py
	$(VENV)/bin/python benchmarks/record.py
	$(VENV)/bin/python benchmarks/finetune.py
	$(VENV)/bin/python benchmarks/launch.py
	$(VENV)/bin/python benchmarks/estimates.py
	$(VENV)/bin/python -m benchmarks.counts
	$(VENV)/bin/python -m benchmarks.limits

fuzz: install ## Fuzz the checkpoint readers for an hour, or for ARGS=-max_total_time=SECONDS
	$(VENV)/bin/python -m pip install --quiet atheris==3.0.0
	$(VENV)/bin/python -m tests.fuzz $(ARGS)

gpu: ## Test and time the monitor on a GPU, or rehearse on a CPU, and write gpu-report.md
	@$(GPU_PYTHON) -m tests.gpu

docs: install ## Rewrite docs/rules.md from the rules' own explanations
	$(VENV)/bin/python -m tests.rules.test_docs

pins: ## Rewrite constraints.txt from what .venv holds
	$(VENV)/bin/python .ci/pins.py

test-oldest: $(OLDEST_VENV)/.installed ## Run the tests on the lower bounds (Python 3.10 to 3.12)
	$(OLDEST_VENV)/bin/python $(PYTEST) $(ARGS)

test-deepspeed: $(DEEPSPEED_VENV)/.installed ## Run the DeepSpeed tests
	$(DEEPSPEED_VENV)/bin/python -m pytest -m deepspeed tests/distributed $(ARGS)

test-libraries: $(LIBRARIES_VENV)/.installed ## Run the tests on W&B, MLflow, torchao and bitsandbytes
	$(LIBRARIES_VENV)/bin/python -m pytest -m libraries tests/libraries $(ARGS)

corpus: $(CORPUS_VENV)/.installed ## Run healthy programs on public libraries, then planted bugs
	$(CORPUS_VENV)/bin/python corpus/run.py $(ARGS)

# $(call environment,FOLDER,CONSTRAINTS)
define environment
	test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --constraint constraints.txt pip
	$(1)/bin/python -m pip install --no-compile --constraint $(2) --editable '.[dev]'
endef

$(VENV)/.installed: pyproject.toml constraints.txt
	$(call environment,$(VENV),constraints.txt)
	$(VENV)/bin/python -m pip install --no-compile $(TRITON)
	touch $@

$(OLDEST_VENV)/.installed: pyproject.toml constraints-oldest.txt
	$(call environment,$(OLDEST_VENV),constraints-oldest.txt)
	touch $@

$(DEEPSPEED_VENV)/.installed: pyproject.toml constraints.txt
	$(call environment,$(DEEPSPEED_VENV),constraints.txt)
	$(DEEPSPEED_VENV)/bin/python -m pip install --constraint constraints.txt deepspeed==0.20.3
	touch $@

$(LIBRARIES_VENV)/.installed: pyproject.toml constraints.txt
	$(call environment,$(LIBRARIES_VENV),constraints.txt)
	$(LIBRARIES_VENV)/bin/python -m pip install --constraint constraints.txt $(LIBRARIES)
	touch $@

$(CORPUS_VENV)/.installed: pyproject.toml corpus/requirements.txt
	test -x $(CORPUS_VENV)/bin/pip || $(PYTHON) -m venv $(CORPUS_VENV)
	$(CORPUS_VENV)/bin/python -m pip install --requirement corpus/requirements.txt --editable '.[fast]'
	touch $@

.venv-demo/.installed: pyproject.toml constraints.txt
	@echo "Installing torch and ckpt-callbacks into .venv-demo. This happens once."
	@test -x .venv-demo/bin/pip || $(PYTHON) -m venv .venv-demo
	@.venv-demo/bin/python -m pip install -qq --no-compile --constraint constraints.txt --editable .
	@touch $@
