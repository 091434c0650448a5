# Each target makes the virtual environment that it needs. ARGS goes to the program it runs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
DEV := .venv/bin

.PHONY: demo test lint docs benchmark sweep

demo: .venv-demo/ready
	.venv-demo/bin/python examples/new_tokens.py $(ARGS)

test: .venv/ready
	OMP_NUM_THREADS=1 $(DEV)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

docs: .venv/ready
	$(DEV)/mkdocs build --strict

benchmark: .venv/ready
	$(DEV)/python -m benchmarks.speed $(ARGS)

sweep: .venv/ready
	$(DEV)/python -m benchmarks.token_sweep $(ARGS)

.venv/ready: EXTRA = dev
.venv-demo/ready: EXTRA = hf
.venv/ready .venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile '$(TORCH)'
	$(@D)/bin/pip install --quiet --no-compile '$(TORCH)' --editable '.[$(EXTRA)]'
	touch $@
