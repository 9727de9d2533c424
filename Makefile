PYTHON ?= python$(shell cat .python-version)
HOST_PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: run test test-all test-hosts lint docs bench bench-sample bench-gpu

run: .venv/app.done
	$(BIN)/python app.py --open

test: .venv/test.done
	$(BIN)/python -m pytest -m "not slow"

test-all: test
	$(BIN)/python -m pytest -m slow

# A smoke test with the versions that Hugging Face Spaces and Colab impose.
test-hosts: .venv-hosts/test.done
	.venv-hosts/bin/python -m pytest --noconftest -n0 tests/integration/test_smoke.py

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/test.done
	$(BIN)/python -m tools.api_reference

bench: .venv/bench.done
	$(BIN)/python -m benchmarks.speed

bench-sample: .venv/bench.done
	$(BIN)/python -m benchmarks.sample throughput
	$(BIN)/python -m benchmarks.sample memory

bench-gpu: .venv/test.done
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each is installed again only when its list changes, so a set-up checkout needs no network.
.venv/app.done: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/test.done .venv/bench.done: .venv/%.done: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@ .venv/app.done

.venv-hosts/test.done: requirements.txt .ci/host-constraints.txt
	$(HOST_PYTHON) -m venv .venv-hosts
	.venv-hosts/bin/python -m pip install -r requirements.txt -c .ci/host-constraints.txt pytest pytest-xdist
	touch $@
