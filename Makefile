PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
PROJECTS := . $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml conformance/pyproject.toml))
SOURCES := tilelang tilelang_core $(patsubst %/__init__.py,%,$(wildcard plugins/*/tile_*/__init__.py conformance/tile_*/__init__.py))
TESTS := tests $(wildcard plugins/*/tests conformance)
FAST_TESTS := $(addprefix tests/,ir layout language passes simulate) \
	$(addprefix --ignore=tests/,passes/test_fit.py passes/test_scale.py simulate/test_deleted_barriers.py)
INSTALLED := .venv/installed

.PHONY: demo test test-fast test-outside test-slow lint docs wheels install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(TESTS)

# The IR, the tracer, the passes and the simulator, without their few slow files.
test-fast: $(INSTALLED)
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(FAST_TESTS)

# Our PTX interpreter on Triton's kernels, and our descriptors against CuTe's. It downloads Triton into build/.
test-outside: $(INSTALLED)
	$(BIN)/python -m pytest -q -m slow $(addprefix plugins/tile_cuda/tests/test_,interpreter_on_triton.py against_cute.py)

# Clean environments, Inductor and a model from the Hugging Face hub. It needs the network.
test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -q -m slow $(TESTS)

wheels: $(INSTALLED)
	$(BIN)/python -m pip wheel -q --no-deps --no-build-isolation --wheel-dir dist $(addprefix ./,$(PROJECTS))

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES)
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

install: $(INSTALLED)

# Our distributions are not published, so --no-deps keeps pip from looking for them in an index.
$(INSTALLED): requirements-dev.txt $(addsuffix /pyproject.toml,$(PROJECTS))
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-deps --no-build-isolation $(addprefix -e ,$(PROJECTS))
	touch $@
