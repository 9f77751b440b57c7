PYTHON ?= python3
# The version that the figures in benchmarks/README.md were measured with.
TORCH ?= torch==2.13.0
NUMPY ?= numpy
BIN := .venv/bin
# With cached bytecode, the processes that tests start do not each compile the source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test pytest quick lint gpu hub slurm rehearse plans docs install

demo: install
	$(BIN)/fvtrain recipes/predictor_v4_joint.toml --output runs/demo-$$(date +%Y%m%d-%H%M%S)

# After a failure, lint runs again from its caches, as pytest's output has buried what it found.
test: install
	@$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest \
		|| { $(MAKE) --no-print-directory lint; exit 1; }

pytest: install
	$(PYTEST)

quick: install
	$(PYTEST) -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Where there is no .venv, a Python that has torch already is used as it is.
GPU_PYTHON ?= $(shell test ! -e .venv/installed && $(PYTHON) -c 'import torch' 2>/dev/null \
	&& echo $(PYTHON) || echo $(BIN)/python)
RESULTS ?= runs/gpu.json

gpu:
	@python="$(GPU_PYTHON)"; test "$$python" != $(BIN)/python || $(MAKE) install || exit; \
	"$$python" scripts/gpu_checks.py $(PARTS) --results "$(RESULTS)" $(if $(WHEELS),--wheels "$(WHEELS)")

hub: install
	FVTRAIN_TEST_HUB=1 $(BIN)/pytest -m hub -s

slurm: install
	scripts/local_slurm.sh $(BIN)/pytest -m slurm

rehearse: install
	$(BIN)/python scripts/rehearse.py $(if $(PROMPTS),"$(PROMPTS)")

plans: install
	$(BIN)/python scripts/write_plans.py --changed
	FVTRAIN_TEST_PLANS=1 $(PYTEST) tests/test_real_size.py

docs: install
	$(BIN)/python scripts/write_options.py
	$(BIN)/python scripts/write_combinations.py --train

install: .venv/installed

.venv/installed: pyproject.toml plugins/example/pyproject.toml plugins/ltx/pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" "$(NUMPY)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --editable plugins/example --editable plugins/ltx
	touch $@
