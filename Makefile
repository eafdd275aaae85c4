PYTHON ?= python3
BIN := .venv/bin

# One worker more than the cores, since a drill spends much of its time waiting for a deadline.
PARALLEL := --numprocesses $(shell echo $$(( $$(nproc) + 1 ))) --maxprocesses 9 --dist worksteal
# `make test` runs the simulator's tests beside the others, with fewer workers.
BESIDE := --numprocesses $(shell echo $$(( ($$(nproc) + 1) / 2 ))) --maxprocesses 4 --dist worksteal
SIMULATED := SIMCUDA=1 PYTHONPATH=$(CURDIR)/tests/kit/hooks
# `make test` forks its learners from a process that has imported torch. The drills start each afresh.
AFRESH := REAL_LAUNCHES=1
# The GPU targets install nothing. They use .venv if it is there, or else a Python that has headway's dependencies.
GPU_PYTHON := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard .venv/trains),$(BIN)/python,$(PYTHON))
FLOOR := torch==2.11.0 transformers==5.17.0 huggingface-hub==1.33.0 peft==0.21.0 accelerate==1.15.0

.PHONY: setup demo test lint bench bench-more bench-scale bench-rollouts drills soak examples tutorial docs data
.PHONY: test-peers test-install test-all test-ray test-vllm test-cpu test-sim test-gpu test-floor bench-gpu bench-sim

setup: .venv/ready

# Only what training needs. torch goes first and alone, so that pip takes the build that it is set up to prefer.
.venv/trains: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# And all that the tests, linters and benchmarks need.
.venv/ready: .venv/trains
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

data:
	$(PYTHON) examples/write_data.py

demo: .venv/trains data
	$(BIN)/python examples/sums/demo.py

# Every process that a test starts imports headway, so it is compiled first, even where Python writes no bytecode.
test: setup
	$(BIN)/python -m compileall -q src tests/kit tests/simcuda
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-cpu test-sim SIM_PARALLEL='$(BESIDE)'

test-cpu: setup
	$(BIN)/pytest --quiet $(PARALLEL)

# The GPU tests, on a simulated GPU. MARKS=gpu adds the slow ones.
MARKS ?= gpu and not slow
SIM_PARALLEL ?= $(PARALLEL)
test-sim: setup
	@if PYTHONPATH=tests $(BIN)/python -c 'import simcuda; exit(not simcuda.can_run())'; then \
		$(SIMULATED) $(BIN)/pytest --quiet tests/gpu -m '$(MARKS)' $(SIM_PARALLEL); \
	else \
		echo 'The simulator needs a CPU build of torch, and this one has CUDA. Run `make test-gpu` instead.'; \
	fi

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# VLLM_PYTHON=PYTHON, where that has TRL, peft and vLLM, adds vLLM to this target and the next.
bench: setup
	$(BIN)/python -m bench.speed
	$(BIN)/python -m bench.speed short --model HuggingFaceTB/SmolLM2-360M-Instruct
	$(BIN)/python -m bench.growth

bench-more: setup
	$(BIN)/python -m bench.families
	$(BIN)/python -m bench.supervised
	$(BIN)/python -m bench.learning
	$(BIN)/python -m bench.plain
	$(BIN)/python -m bench.samplers

bench-rollouts: setup
	$(BIN)/python -m bench.lag
	$(BIN)/python -m bench.curriculum

drills: setup
	$(AFRESH) $(BIN)/pytest tests/drills -m '' --drill-table
	$(BIN)/python -m bench.faults

soak: setup
	$(AFRESH) $(BIN)/pytest tests/controller/test_soak.py -m slow -s
	$(BIN)/pytest tests/controller/test_sequences.py -m '' $(PARALLEL)

# GSM8K=FOLDER, where that has its train.jsonl, adds the example that needs it.
examples: setup data
	for name in countdown summaries dialogue maths; do $(BIN)/headway train examples/$$name/small.toml || exit; done
	$(BIN)/python examples/shapes/draw.py
	for name in sentiment/run distil/run shapes/run cave/run lockers/run lockers/agent; do $(BIN)/headway train examples/$$name.toml || exit; done
	$(if $(GSM8K),$(BIN)/headway train examples/gsm8k/small.toml --data $(GSM8K)/train.jsonl)

tutorial: setup
	$(BIN)/pytest tests/project/test_tutorial.py -m slow -s

test-install: setup
	$(BIN)/pytest tests/project/test_install.py -m slow

# Every test that needs no cluster, vLLM, GPU or soak, including those of which `test` runs only a sample.
test-all: setup
	$(BIN)/pytest -m 'not gpu' $(PARALLEL) \
		$(addprefix --ignore tests/,controller/test_soak.py controller/test_sequences.py project/test_install.py \
		project/test_tutorial.py peers \
		runtime/test_ray.py inference/test_real_vllm.py inference/test_real_vllm_models.py)
	$(MAKE) --no-print-directory test-sim MARKS=gpu

test-ray: setup
	$(BIN)/pytest tests/runtime/test_ray.py -m slow -s

test-vllm: setup
	$(BIN)/pytest tests/inference/test_real_vllm*.py -m slow -s

# Agent frameworks and reasoning-gym go into a layer over .venv. OpenEnv pins another mcp, so it has its own Python.
.venv-peers/ready: .venv/ready
	$(PYTHON) -m venv .venv-peers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> $$(echo .venv-peers/lib/*/site-packages)/below.pth
	.venv-peers/bin/pip install --quiet openai-agents 'pydantic-ai-slim[openai]' langchain langchain-openai anthropic reasoning-gym
	$(PYTHON) -m venv .venv-openenv
	.venv-openenv/bin/pip install --quiet openenv
	touch $@

test-peers: .venv-peers/ready
	OPENENV_PYTHON=$(CURDIR)/.venv-openenv/bin/python .venv-peers/bin/python -m pytest tests/peers -m slow -s

bench-scale: setup
	$(BIN)/python -m bench.long
	$(BIN)/python -m bench.controller
	$(BIN)/python -m bench.turns
	$(BIN)/python -m bench.agents

test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu -m gpu --numprocesses 4 --dist loadgroup --junitxml gpu-tests.xml -o junit_logging=all

bench-gpu:
	$(GPU_PYTHON) -m bench.gpu

bench-sim: setup
	$(SIMULATED) $(BIN)/python -m bench.gpu --tiny

# The oldest versions that pyproject.toml allows.
.venv-floor/ready: pyproject.toml
	$(PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install --quiet $(FLOOR) --editable '.[bitsandbytes]' hypothesis pytest pytest-xdist
	touch $@

test-floor: .venv-floor/ready
	.venv-floor/bin/pytest $(PARALLEL) $(addprefix tests/,models learner distributed algorithms/test_gradients.py \
		inference/test_sampler.py inference/test_turn_sampling.py store/test_formats.py)
	.venv-floor/bin/python tests/kit/compile_triton.py

docs: setup
	$(BIN)/python docs/write_settings.py
	WRITE_DOCS=1 $(BIN)/pytest --quiet tests/models/test_families.py -k those_of_transformers
	WRITE_DOCS=1 $(SIMULATED) $(BIN)/pytest --quiet tests/gpu/test_families_on_gpu.py -m gpu -k those_of_transformers
