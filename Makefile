PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile
INSTALL_LOW_RANK := $(BIN)/python -m pip install --quiet --no-deps \
	--requirement benchmarks/requirements-low-rank.txt

.PHONY: demo test test-fast test-cpu test-gpu test-oldest lint bench quality

demo: $(VENV)/.demo
	$(BIN)/shardwise finetune --model HuggingFaceTB/SmolLM2-135M \
		--data examples/lighthouse.txt --out runs/demo --overwrite \
		--tier cpu --steps 15 --batch-size 2 --seq-len 128 --held-out 0.1 --lr 2e-4

test: test-cpu test-gpu

# Status 5 is pytest's for no tests, which is no error if ARGS chooses only the other target's.
test-cpu: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m 'not gpu' $(ARGS) $(if $(ARGS),|| test $$? = 5)

test-gpu: $(VENV)/.dev
	$(PYTEST) --gpu $(ARGS) $(if $(ARGS),|| test $$? = 5)

FAST_TESTS := tests/optimizer/test_against_torch.py tests/optimizer/test_rule.py \
	tests/optimizer/test_plan_cache.py tests/optimizer/test_state.py tests/test_pipeline.py \
	tests/test_storage.py tests/checkpoint/test_released_optimizers.py

test-fast: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --quiet -m 'not gpu' -k 'not ddp' $(FAST_TESTS) $(ARGS)

test-oldest:
	$(MAKE) VENV=$(VENV)/oldest CONSTRAINTS=tests/constraints-oldest.txt test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# In an environment of its own: transformers imports the peers wherever it finds them.
# Only making it needs a network.
bench:
	-$(MAKE) VENV=$(VENV)/bench $(VENV)/bench/.peers
	@python=$(VENV)/bench/bin/python; \
	if [ ! -e $(VENV)/bench/.peers ]; then \
		python=$(if $(wildcard $(VENV)/.dev $(VENV)/.demo),$(BIN)/python,$(PYTHON)); \
		echo "The peers could not be installed, so $$python runs those that it has." >&2; \
	fi; \
	exec $$python -m benchmarks $(ARGS)

quality: $(VENV)/.dev
	$(BIN)/python -m benchmarks.quality $(ARGS)

$(VENV)/.peers: benchmarks/requirements.txt pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[finetune]' --requirement $<
	$(INSTALL_LOW_RANK)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[finetune]'
	touch $@

# DeepSpeed and INFTY get folders of their own, which only the tests that run them put on their path.
$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) tests/requirements-deepspeed.txt \
		tests/requirements-infty.txt | $(BIN)/python
	$(INSTALL) '.[finetune,trainer,test,lint]'
	$(INSTALL_LOW_RANK)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/deepspeed \
		--requirement tests/requirements-deepspeed.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/infty \
		--requirement tests/requirements-infty.txt
	touch $@
