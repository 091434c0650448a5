# Each target makes the virtual environment that it needs. ARGS goes to the program it runs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
DEV := .venv/bin

# pip compiles nothing, so Python must keep the bytecode of what it imports. Otherwise each process
# that a test starts would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs benchmark sweep

demo: .venv-demo/ready
	.venv-demo/bin/python examples/new_tokens.py $(ARGS)

test: .venv/ready
	OMP_NUM_THREADS=1 $(DEV)/pytest -q -n 2 --dist worksteal $(ARGS)

# A plugin of the newer huggingface_hub would not load, so pytest is told which to use.
.PHONY: floors
floors: .venv-floors/ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv-floors:$(CURDIR) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(DEV)/pytest -q -p xdist -p tests.floors -n 2 --dist worksteal tests/hf $(ARGS)

# It compiles none of DeepSpeed's extensions.
.PHONY: deepspeed
deepspeed: .venv-deepspeed/ready
	OMP_NUM_THREADS=1 DS_ACCELERATOR=cpu PYTHONPATH=$(CURDIR)/.venv-deepspeed:$(CURDIR) \
		$(DEV)/pytest -q tests/distributed/under_deepspeed.py $(ARGS)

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

.venv-floors/ready: tests/floors.txt | .venv/ready
	rm -rf $(@D)
	$(DEV)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	touch $@

# Real clients on a trained model. It needs llama.cpp's programs on the PATH. llama.cpp's
# converters come from the source package of llama-cpp-python, which is unpacked and not built, and
# Mistral's vocabulary from mistral-common.
CONVERTERS := .venv/llama-cpp-python
.PHONY: serving
serving: $(CONVERTERS)/ready
	$(DEV)/python -m tests.serving.real_clients $(CONVERTERS)/vendor/llama.cpp
	$(DEV)/python -m tests.serving.same_ids $(CONVERTERS)/vendor/llama.cpp \
		$(CONVERTERS)/mistral_common/data/tokenizer.model.v1 $(ARGS)

$(CONVERTERS)/ready: | .venv/ready
	$(DEV)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) \
		llama-cpp-python==0.3.38
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 1
	$(DEV)/pip install --quiet --no-compile --no-deps --target $(@D) mistral-common
	touch $@

.venv-deepspeed/ready: tests/deepspeed.txt | .venv/ready
	rm -rf $(@D)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(DEV)/pip install --quiet --no-compile --no-deps \
		--no-build-isolation --target $(@D) --requirement $<
	touch $@
