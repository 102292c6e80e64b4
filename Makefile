PYTHON ?= python3
BIN := .venv/bin
LIBRARIES := .venv-libraries/bin
MINILM := hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
TEXT := --text text --pool mean --max-length 128
PARTS := job calls convolutions tolerance quantised images start trees table check shards

# Nothing that the demo, tests or benchmarks use may report home. CI silences OpenVINO.
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export CI := true
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-libraries test-lowest test-arm lint faults kills pipelines
.PHONY: bench bench-zoo bench-tasks bench-serving bench-workers bench-group

demo: .venv/installed build/paragraphs.csv
	$(BIN)/shoal tune $(MINILM) build/paragraphs.csv $(TEXT) --budget 20 --log build/tuning.pb
	$(BIN)/shoal run $(MINILM) build/paragraphs.csv -o build/vectors.parquet $(TEXT) --keep id
	$(BIN)/python -m benchmarks.demo

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not long'

test-long: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m long

# Against sentence-transformers, optimum and others, on real models.
test-libraries: .venv-libraries/installed
	$(LIBRARIES)/pytest -q -n 2 --dist loadfile tests/libraries

# The tests again, with every dependency at the lowest version that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q -n 2 --dist worksteal

# The kernels for ARM, under emulation. It needs qemu-user and micromamba.
test-arm: .venv/installed-dev
	.ci/arm

lint: .venv/installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache >/dev/null || $(BIN)/lint-imports --no-cache

faults: .venv/installed-dev
	$(BIN)/python tests/group/simulator.py 10000

kills: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python -m job.workers.kills 100

# `make bench ONLY="calls job"` runs some of it.
bench: .venv/installed-dev .venv/installed-bench build/paragraphs.csv build/models/exported
	@for part in $(or $(ONLY),$(PARTS)); do $(BIN)/python -m benchmarks.$$part || exit; done

# `make bench-zoo ONLY="silero smollm2"` runs some of it.
bench-zoo: .venv/installed .venv-libraries/installed
	$(LIBRARIES)/python -m benchmarks.zoo.feeds $(ONLY)
	$(BIN)/python -m benchmarks.zoo $(ONLY)

# Beside each task's own library.
bench-tasks: .venv-libraries/installed build/paragraphs.csv
	@for part in $(or $(ONLY),tasks generation transcription); do $(LIBRARIES)/python -m benchmarks.$$part || exit; done

bench-serving: .venv/installed-dev .venv-libraries/installed
	$(LIBRARIES)/python -c 'from benchmarks.zoo import build; build.folder("minilm"); build.folder("smollm2")'
	$(BIN)/python -m benchmarks.serving $(ONLY)

bench-workers: .venv/installed-dev
	$(BIN)/python -m benchmarks.workers

# Compares the image job with Hugging Face's pipelines.
pipelines: .venv/installed build/models/exported
	.venv-export/bin/pip install -q pillow
	.venv-export/bin/python -m benchmarks.pipelines $(BIN)/python

bench-group: .venv-export/installed
	.venv-export/bin/pip install -q -e . mpich mpi4py
	.venv-export/bin/python -m benchmarks.group

build/paragraphs.csv: benchmarks/paragraphs.py | .venv/installed
	$(BIN)/python -m benchmarks.paragraphs

build/models/exported: benchmarks/export.py | .venv-export/installed
	.venv-export/bin/python -m benchmarks.export
	touch $@

# transformers holds tokenizers back, so it and torch get an environment of their own.
.venv-export/installed:
	$(PYTHON) -m venv .venv-export
	.venv-export/bin/pip install -q torch==2.13.0 'transformers>=4.57,<6' 'onnxscript>=0.5,<1'
	touch $@

.venv-libraries/installed: pyproject.toml
	$(PYTHON) -m venv .venv-libraries
	$(LIBRARIES)/pip install -q -e '.[libraries]'
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lowest.py >.venv-lowest/constraints.txt
	.venv-lowest/bin/pip install -q -c .venv-lowest/constraints.txt -e '.[dev]'
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
