PYTHON ?= python3
BIN := .venv/bin
GSM8K ?= ../shared/data/gsm8k

.PHONY: setup demo test lint bench bench-scale drills soak examples test-install test-all test-ray test-vllm test-gpu docs data

setup: .venv/ready

# torch goes first and alone, so that pip takes the build that it is set up to prefer.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

data: setup
	$(BIN)/python examples/write_data.py

demo: data
	$(BIN)/python examples/sums/demo.py

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m bench.speed
	$(BIN)/python -m bench.learning
	$(BIN)/python -m bench.plain
	$(BIN)/python -m bench.growth
	$(BIN)/python -m bench.samplers
	$(BIN)/python -m bench.speed short --model HuggingFaceTB/SmolLM2-360M-Instruct --steps 2

drills: setup
	$(BIN)/pytest tests/drills -m '' --drill-table
	$(BIN)/python -m bench.faults

soak: setup
	$(BIN)/pytest tests/test_soak.py -m slow -s

examples: data
	for name in countdown summaries dialogue maths; do $(BIN)/headway train examples/$$name/small.toml || exit; done
	for name in sentiment/run lockers/run lockers/agent; do $(BIN)/headway train examples/$$name.toml || exit; done
	$(BIN)/headway train examples/gsm8k/small.toml --data $(GSM8K)/train.jsonl

test-install: setup
	$(BIN)/pytest tests/test_install.py -m slow

# Every test that needs no cluster, vLLM, GPU or soak, including those of which `test` runs only a sample.
test-all: setup
	$(BIN)/pytest -m 'not gpu' --numprocesses auto --maxprocesses 8 --dist worksteal \
		$(addprefix --ignore tests/,test_soak.py test_install.py scale/test_ray.py scale/test_real_vllm.py)

test-ray: setup
	$(BIN)/pytest tests/scale/test_ray.py -m slow -s

test-vllm: setup
	$(BIN)/pytest tests/scale/test_real_vllm.py -m slow -s

bench-scale: setup
	$(BIN)/python -m bench.long
	$(BIN)/python -m bench.controller
	$(BIN)/python -m bench.turns

test-gpu: setup
	$(BIN)/pytest -m gpu

docs: setup
	$(BIN)/python docs/write_settings.py
