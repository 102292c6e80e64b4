PYTHON ?= python3
BIN := .venv/bin
MINILM := hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
TEXT := --text text --pool mean --max-length 128

# Nothing that the demo, tests or benchmarks use may report home. CI silences OpenVINO.
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export CI := true
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: .venv/installed build/paragraphs.csv
	$(BIN)/shoal tune $(MINILM) build/paragraphs.csv $(TEXT) --budget 20 --log build/tuning.pb >/dev/null
	$(BIN)/shoal run $(MINILM) build/paragraphs.csv -o build/vectors.parquet $(TEXT) --keep id
	$(BIN)/python -m benchmarks.demo

test: lint
	$(BIN)/pytest -q

lint: .venv/installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache >/dev/null || $(BIN)/lint-imports --no-cache

# `make bench ONLY="calls job"` runs some of it.
bench: .venv/installed-dev .venv/installed-bench build/paragraphs.csv build/models/exported
	@for part in $(or $(ONLY),job calls start trees table check); do $(BIN)/python -m benchmarks.$$part || exit; done

build/paragraphs.csv: benchmarks/paragraphs.py | .venv/installed
	$(BIN)/python -m benchmarks.paragraphs

# transformers holds tokenizers back, so the exporter gets an environment of its own.
build/models/exported: benchmarks/export.py
	$(PYTHON) -m venv .venv-export
	.venv-export/bin/pip install -q torch==2.13.0 'transformers>=4.57,<6' 'onnxscript>=0.5,<1'
	.venv-export/bin/python -m benchmarks.export
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
