# Every target installs what it needs into .venv.
PYTHON ?= python3
REF ?= $(BASE)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --quiet --compile-bytecode -c constraints.txt

.PHONY: quickstart test test-slow test-gpu test-vllm lint bench bench-peers

quickstart: .venv/.library
	$(BIN)/python docs/tutorials/quickstart.py $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -m "not slow" --ignore tests/vllm $(ARGS)

# Kill tests and soaks at their full size.
test-slow: .venv/.dev
	$(BIN)/pytest -m slow --ignore tests/vllm $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu --ignore tests/vllm tests benchmarks $(ARGS)

# vLLM pins other versions of our dependencies, so it has an environment of its own.
test-vllm:
	bash scripts/vllm_env.sh .venv-vllm
	.venv-vllm/bin/pytest -m "not slow" tests/vllm $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	BASE=$(REF) bash scripts/gate.sh $(ARGS)

bench-peers: .venv/.dev
	bash scripts/torchrl_env.sh
	$(BIN)/python -m benchmarks.peers $(ARGS)

# pip installs torch, so that its settings decide between a CPU and a CUDA build. uv is faster for the rest.
.venv/.torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch uv
	touch $@

.venv/.library: .venv/.torch pyproject.toml
	$(INSTALL) -e '.[transformers,math]'
	touch $@

.venv/.dev: .venv/.library
	$(INSTALL) -e '.[transformers,math,files,ray,gate]' --group dev --group peers
	$(INSTALL) --no-deps verl==0.9.1  # for its DataProto alone
	touch $@
