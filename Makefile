PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VLLM ?= .venv-vllm
PEERS ?= .venv-peers
FLOORS ?= .venv-floors

.PHONY: demo test test-docs test-explorer test-studies test-cluster test-vllm test-families test-dictionaries test-floors lint bench gpu-wheels gpu

demo: $(VENV)/.installed
	$(BIN)/actdb demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-docs: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 tests/docs

test-explorer: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/explorer

test-studies: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 tests/smoke

test-cluster: $(VENV)/.installed
	$(BIN)/pytest tests/cluster

test-vllm: $(VLLM)/.installed
	$(VLLM)/bin/pytest tests/vllm -W default --disable-warnings

test-families: $(VENV)/.installed
	$(BIN)/python -m tests.every_family

test-dictionaries: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python -m tests.dictionaries.against_libraries $(PEERS)/bin/python

# Old releases use what their own dependencies have since deprecated, so here that is no error.
test-floors: $(FLOORS)/.installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest --numprocesses 2 --dist loadfile -W ignore::DeprecationWarning
	$(FLOORS)/bin/pytest tests/cluster -W ignore::DeprecationWarning

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy actdb
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python -m benchmarks.race $(PEERS)/bin/python
	$(BIN)/python -m benchmarks.race $(PEERS)/bin/python 10x
	$(BIN)/python -m benchmarks.ingest
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.feeding
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.query
	$(BIN)/python -m benchmarks.views
	$(BIN)/python -m benchmarks.billion
	$(BIN)/python -m benchmarks.upkeep
	$(BIN)/python -m benchmarks.probes
	$(BIN)/python -m benchmarks.analyses
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.fine_tunes
	$(BIN)/python -m benchmarks.monitors
	$(BIN)/python -m benchmarks.features $(PEERS)/bin/python
	$(BIN)/python -m benchmarks.circuits $(PEERS)/bin/python
	$(BIN)/python -m benchmarks.explorer
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.soak

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,explore,peft,ray,s3]'
	touch $@

# uv installs these, since it says which floors conflict where pip would search for a long time.
$(FLOORS)/.installed: pyproject.toml tests/floors.py
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet uv
	$(FLOORS)/bin/python tests/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/uv pip install --quiet --python $(FLOORS)/bin/python --only-binary :all: \
		--constraint $(FLOORS)/floors.txt --editable '.[dev,accelerate,explore,peft,ray,s3]'
	touch $@

$(PEERS)/.installed: benchmarks/jobs/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@

# vLLM's own wheel, without the CUDA packages that it asks for, and a platform that runs it on a CPU.
$(VLLM)/.installed: pyproject.toml constraints.txt $(wildcard tests/vllm/platform/*.*)
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile --no-deps vllm==0.35.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	$(VLLM)/bin/python tests/vllm/requirements.py > $(VLLM)/requirements.txt
	grep -E '^(torch|peft|duckdb|pytest|hypothesis)==' constraints.txt >> $(VLLM)/requirements.txt
	$(VLLM)/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $(VLLM)/requirements.txt --editable .
	cp -R tests/vllm/platform $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-deps $(VLLM)/platform
	touch $@

# For a GPU machine with no network: fetch what a usual torch image lacks, copy the checkout over, run `make gpu`.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --dest .whl \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
		--constraint constraints.txt duckdb zarr numcodecs donfig google-crc32c msgspec

gpu: export PYTHONPATH := .whl/site
gpu:
	$(PYTHON) -c 'import torch; print(torch.cuda.get_device_name())'
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .whl/site .whl/*.whl
	$(PYTHON) -m actdb doctor
	$(PYTHON) -m pytest tests/test_gpu.py
	$(PYTHON) -u -m benchmarks.ingest --gpu
	$(PYTHON) -u -m benchmarks.probes gpu
