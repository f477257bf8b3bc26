PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
VLLM := .venv/vllm
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
DEMO := SmolLM2-135M-Instruct-4bit-mlx
NATIVE := $(shell find kernels -name '*.c' -o -name '*.h')
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: demo test test-quick test-vllm test-cuda check docs reference

demo: .venv/installed
	$(BIN)/hubquant plan HuggingFaceTB/SmolLM2-135M-Instruct
	$(BIN)/hubquant convert HuggingFaceTB/SmolLM2-135M-Instruct -o $(DEMO)
	$(BIN)/mlx_lm.generate --model $(DEMO) --prompt 'What is the capital of France?' --max-tokens 20

test: .venv/installed-dev $(BIN)/llama-debug $(BIN)/ollama $(VLLM)/installed
	$(PYTEST)

test-quick: .venv/installed-dev $(BIN)/llama-debug $(BIN)/ollama
	$(PYTEST) -m "not slow"

test-vllm: $(VLLM)/installed
	HUBQUANT_TEST_VLLM=all $(PYTEST) tests/formats/test_vllm_loader.py

test-cuda: .venv/installed-dev
	HUBQUANT_TEST_CUDA=1 $(BIN)/pytest -q -n auto --maxprocesses 8 tests/calibration/test_cuda.py

check: .venv/installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual in site/. `.venv/bin/mkdocs serve` shows it while you write.
docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

reference: .venv/installed
	$(BIN)/python scripts/generate_commands_page.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The default method needs torch. The version is the one that the tests use, so that it is downloaded only once.
.venv/installed: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q -e '.[calibrate,mlx]' $$(grep '^torch==' requirements-dev.txt)
	touch $@

# mlx-vlm's own requirements bring audio, video and server stacks that loading a model does not need.
.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps mlx-vlm==0.8.6
	touch $@

# llama.cpp judges the GGUF files. Where it cannot be installed, the tests that need it skip, or in CI fail.
$(BIN)/llama-debug: | $(BIN)/python
ifeq ($(CONDA),)
	@echo 'llama.cpp is not installed, because that needs micromamba, mamba or conda.'
else
	-$(CONDA) create -y -q -p $(CURDIR)/.venv/llama.cpp --override-channels -c conda-forge 'llama.cpp=9222=cpu*' \
		&& ln -sf $(CURDIR)/.venv/llama.cpp/bin/llama-* $(BIN)/
endif

# Ollama judges the Modelfile, and the cards' claim that it runs a file.
$(BIN)/ollama: | $(BIN)/python
ifeq ($(CONDA),)
	@echo 'Ollama is not installed, because that needs micromamba, mamba or conda.'
else
	-$(CONDA) create -y -q -p $(CURDIR)/.venv/ollama --override-channels -c conda-forge 'ollama=0.24.0=cpu*' \
		&& ln -sf $(CURDIR)/.venv/ollama/bin/ollama $(BIN)/
endif

# vLLM's loader judges the formats for servers. It pins another compressed-tensors, so it has its own environment, which
# borrows all that it lacks from the main one. Its own requirements would bring gigabytes of CUDA that no test can run.
$(VLLM)/installed: requirements-vllm.txt | .venv/installed-dev
	$(BIN)/python -m venv --clear --without-pip $(VLLM)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(VLLM)/bin/python $(SITE_PACKAGES))/main.pth"
	-$(VLLM)/bin/python -m pip install -q --no-compile --no-warn-conflicts -r requirements-vllm.txt \
		&& $(VLLM)/bin/python -m pip install -q --no-compile --no-deps --only-binary :all: vllm==0.36.0 humming-kernels==0.1.20 \
		&& touch $@
