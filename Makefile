PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-models test-browser check format

run: .venv/run.stamp
	$(BIN)/ipuserve serve $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-models: .venv/dev.stamp
	$(BIN)/pytest -m models $(ARGS)

test-browser: .venv/dev.stamp
	$(BIN)/pytest -m browser $(ARGS)

check: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.stamp
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/run.stamp: requirements/run.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r $<
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/dev.stamp: requirements/dev.txt .venv/run.stamp
	$(BIN)/pip install --quiet -r $<
	touch $@
