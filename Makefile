# Every target installs what it needs into .venv, or into an environment of its own.
PYTHON ?= python3
REF ?= $(BASE)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --quiet --compile-bytecode -c constraints.txt
DEV := -e '.[transformers,math,files,images,agents,mcp,ray,gate]' --group dev --group docs --group peers --group agents
# verl is for its DataProto alone. openenv would bring a web UI, and an older mcp.
NO_DEPS := --no-deps verl==0.9.1 openenv==0.10.0
# These have targets of their own.
APART := --ignore tests/vllm --ignore tests/install
WORKERS ?= --numprocesses=logical --maxprocesses=4 --dist=loadfile
WITH_VERL := PYTHONPATH=$(abspath .venv/verl)

.PHONY: quickstart test test-docs test-install test-vllm test-slow test-gpu test-oldest test-newest
.PHONY: gpu-wheels lint docs bench bench-peers

quickstart: .venv/.library
	$(BIN)/python docs/tutorials/quickstart.py $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(WORKERS) -m "not slow" $(APART) --ignore tests/docs $(ARGS)

# The tutorials at a small size, and the code blocks of the README and the manual.
test-docs: .venv/.dev
	$(BIN)/pytest -m "not slow" tests/docs $(ARGS)

test-install: .venv/.dev
	$(BIN)/pytest tests/install $(ARGS)

# vLLM pins other versions of our dependencies, so it has an environment of its own.
test-vllm:
	bash scripts/vllm_env.sh .venv-vllm
	.venv-vllm/bin/pytest -m "not slow" tests/vllm tests/llm_envs/policies/test_vllm_calls.py $(ARGS)

# Kill tests and soaks at their full size.
test-slow: .venv/.verl
	$(WITH_VERL) $(BIN)/pytest -m slow $(APART) $(ARGS)

# For a machine with no network, so it installs nothing: it runs on $(PYTHON)'s packages and the wheels below.
test-gpu:
	$(PYTHON) scripts/gpu.py $(ARGS)

# On a connected machine: what a GPU machine with torch, transformers and peft usually lacks.
GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download --quiet --dest build/gpu-wheels --no-deps --only-binary=:all: -c constraints.txt \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		tensordict 'pyvers<0.3' tenacity filelock trl==1.20.0 datasets 'dill<0.4.2' 'multiprocess<0.70.20' $(ARGS)

# These five, at each end of their ranges in pyproject.toml.
oldest = $(shell grep -oE '(torch|tensordict|transformers|numba|numpy)>=[0-9.]+' pyproject.toml | sed 's/>/=/' | sort -u)
# That transformers needs torchvision for the image processors in the tests.
oldest += torchvision
newest = --upgrade torch tensordict transformers numba numpy
# The second install is there because the peers hold some of the five back, as TorchRL does tensordict.
test-oldest test-newest: test-%: .venv/.torch
	$(PYTHON) -m venv .venv-$*
	$(BIN)/uv pip install --python .venv-$*/bin/python --quiet $($*) $(DEV)
	$(BIN)/uv pip install --python .venv-$*/bin/python --quiet $($*)
	$(BIN)/uv pip install --python .venv-$*/bin/python --quiet $(NO_DEPS)
	OMP_NUM_THREADS=1 .venv-$*/bin/pytest $(WORKERS) -m "not slow" $(APART) --ignore tests/docs $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the manual to site/. A broken link, a page outside the menu or a bad docstring fails it.
docs: .venv/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build $(ARGS)

bench: .venv/.dev
	BASE=$(REF) bash scripts/gate.sh $(ARGS)

bench-peers: .venv/.verl
	bash scripts/torchrl_env.sh
	$(WITH_VERL) $(BIN)/python -m benchmarks.peers $(ARGS)

# pip installs torch, so that its settings decide between a CPU and a CUDA build. uv is faster for the rest.
.venv/.torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch uv
	touch $@

.venv/.library: .venv/.torch pyproject.toml
	$(INSTALL) -e '.[transformers,math]'
	touch $@

.venv/.dev: .venv/.library
	$(INSTALL) $(DEV)
	$(INSTALL) $(NO_DEPS)
	touch $@

.venv/.verl: .venv/.dev
	$(INSTALL) --target .venv/verl --no-deps --group verl
	touch $@
