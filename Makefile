PYTHON ?= python3
BIN := .venv/bin
LABEL_STUDIO_VENV ?= .venv-label-studio

.PHONY: demo test lint format coverage check-wheel lock docs figures test-litert test-examples test-label-studio gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python scripts/manual/build_site.py
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

coverage: .venv/installed
	$(BIN)/pytest -n 2 --cov --cov-report=term --cov-report=html:build/coverage

check-wheel:
	$(PYTHON) scripts/check_wheel.py

# Run after editing dependencies. `make lock ARGS=--upgrade` also moves to the latest releases.
lock: $(BIN)/uv
	$(BIN)/uv lock $(ARGS)

docs: .venv/installed
	$(BIN)/python scripts/manual/reference.py
	$(BIN)/python scripts/manual/build_site.py

figures: .venv/installed
	$(BIN)/python scripts/figures/steps.py
	$(BIN)/python scripts/figures/architectures.py
	$(BIN)/python scripts/figures/readme_image.py

# The LiteRT converter takes 850 MB and conflicts with the dev group, so it has its own environment.
test-litert: $(BIN)/uv
	UV_PROJECT_ENVIRONMENT=.venv-litert $(BIN)/uv run --locked --no-dev --group test \
		--extra litert-export pytest tests/exporting/test_litert.py

# The examples that need npm, a compiler or MLflow, which `make test` skips.
test-examples: .venv/installed
	npm install --prefix examples/web --no-package-lock
	cmake -S examples/opencv -B build/opencv && cmake --build build/opencv
	$(BIN)/uv run --locked --with mlflow-skinny --with sqlalchemy --with alembic \
		python -m pytest tests/examples

# Starts a real Label Studio on loopback, and drives it with the `chromium` on PATH.
test-label-studio: .venv/installed $(LABEL_STUDIO_VENV)/bin/label-studio
	LABEL_STUDIO_VENV=$(LABEL_STUDIO_VENV) $(BIN)/pytest -rP tests/label_studio $(ARGS)

# Label Studio requires a NumPy that has no wheel for Python 3.14.
$(LABEL_STUDIO_VENV)/bin/label-studio: | $(BIN)/uv
	$(BIN)/uv venv --clear --python 3.13 $(LABEL_STUDIO_VENV)
	$(BIN)/uv pip install --python $(LABEL_STUDIO_VENV) "label-studio>=1.23" playwright

# Requires a CUDA device: make gpu VOC=path/to/VOCdevkit
gpu: .venv/installed
	$(BIN)/pytest tests/training/test_gpu.py
	$(BIN)/python benchmarks/training.py $(VOC) --device cuda --arch ssd300
	$(BIN)/python benchmarks/training.py $(VOC) --device cuda --arch ssdlite320
	run=$$(mktemp -d) && $(BIN)/multibox train $(VOC) --arch ssd300 --minutes 2 --out $$run && \
	$(BIN)/python benchmarks/prediction.py $$run $(VOC) --device cuda

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install uv

# --inexact keeps packages that are not in the lock file, including uv itself.
.venv/installed: pyproject.toml uv.lock | $(BIN)/uv
	$(BIN)/uv sync --locked --inexact --compile-bytecode
	touch $@
