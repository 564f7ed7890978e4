# Each target sets up .venv by itself.
#
#   make demo       prepare SmolLM2-135M and train it on the GPUs, or on 2 CPU ranks
#   make test       lint, type-check and test
#   make test-gpu   test the kernels and their ranks on a GPU
#   make prepare MODEL=ID_OR_DIR [BITS=4] [LORA_RANK=64] [SHARDS=N] [DATA=FILE] [PIPELINE=NAME] [OUT=out] [OVERWRITE=1]
#
# No variable may be called RANK or WORLD_SIZE: make exports them, and torch.distributed reads them.

PYTHON ?= python3
PIPELINE ?= default
OUT := out
BIN := .venv/bin
# The GGUF tests need llama.cpp and Ollama, from conda-forge. With no program to install those, they skip, or fail if CI=true.
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
LLAMA_CPP := 9222
OLLAMA := 0.24.0
# Most installed modules are never imported, and the others are compiled at their first import.
PIP := DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

# Tests start many interpreters, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo prepare test test-main test-interpreter test-gpu lint docs install

demo: install
	gpus=$$($(BIN)/python -c 'import torch; print(torch.accelerator.device_count() or 2)') && \
	$(BIN)/prep run default --model HuggingFaceTB/SmolLM2-135M --rank 16 --world-size $$gpus --out demo
	$(BIN)/train --shards demo --steps 10 --seq-len 256 --batch-size 2 --lr 5e-4

prepare: install
	$(BIN)/prep run "$(PIPELINE)" --out "$(OUT)" \
		$(if $(MODEL),--model "$(MODEL)") $(if $(BITS),--bits $(BITS)) $(if $(LORA_RANK),--rank $(LORA_RANK)) \
		$(if $(SHARDS),--world-size $(SHARDS)) $(if $(DATA),--calibration "$(DATA)") \
		$(if $(filter 1 yes true,$(OVERWRITE)),--overwrite)

# Lint and then the interpreter run beside the main suite, so that no core is left idle.
test: .venv/.dev
	@$(MAKE) --no-print-directory --keep-going --jobs 2 test-main lint test-interpreter

test-main: .venv/.dev $(if $(CONDA),.venv/.llama.cpp-$(LLAMA_CPP) .venv/.ollama-$(OLLAMA))
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The kernels' tests on the CPU. Triton's interpreter has to be chosen before Triton is imported.
test-interpreter: .venv/.dev
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -p no:cacheprovider tests/gpu

# Compiling takes most of the time, so every core helps. Each worker needs its own CUDA context, hence the limit.
test-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "make test-gpu needs an NVIDIA GPU")'
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses logical --maxprocesses 14 --dist loadgroup --no-loadscope-reorder tests/gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m docs.tables

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "loftshard needs Python 3.11 or later: run make PYTHON=/path/to/python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip show --quiet triton 2>/dev/null || $(PIP) 'triton==3.9.0; sys_platform == "linux"'
	$(PIP) --editable '.[dev]'
	touch $@

# If this fails, as on a platform with no such build, the tests say that the program is missing.
define conda_install
	rm -rf .venv/$(1) .venv/.$(1)-*
	-"$(CONDA)" create --yes --quiet --prefix "$(CURDIR)/.venv/$(1)" --override-channels --channel conda-forge \
		'$(1)=$(2)=cpu*' && touch $@
endef

.venv/.llama.cpp-$(LLAMA_CPP): | .venv/.installed
	$(call conda_install,llama.cpp,$(LLAMA_CPP))

.venv/.ollama-$(OLLAMA): | .venv/.installed
	$(call conda_install,ollama,$(OLLAMA))
