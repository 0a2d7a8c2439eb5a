PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-wheels gpu

demo: $(VENV)/.installed
	$(BIN)/actdb demo

test: lint
	$(BIN)/pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy actdb
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.ingest
	$(BIN)/python -m benchmarks.query
	$(BIN)/python -m benchmarks.probes
	$(BIN)/python -m benchmarks.sweep

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,peft,ray,s3]'
	touch $@

# For a GPU machine with no network: fetch what a usual torch image lacks, copy the checkout over, run `make gpu`.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --dest .whl \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
		--constraint constraints.txt duckdb zarr numcodecs donfig google-crc32c

gpu: export PYTHONPATH := .whl/site
gpu:
	$(PYTHON) -c 'import torch; print(torch.cuda.get_device_name())'
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .whl/site .whl/*.whl
	$(PYTHON) -m pytest tests/test_gpu.py
	$(PYTHON) -u -m benchmarks.ingest --gpu
