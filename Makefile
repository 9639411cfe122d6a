PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test setup

run: $(INSTALLED)
	$(BIN)/rlhf train configs/quickstart.yaml

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n 2 --dist loadgroup

setup: $(INSTALLED)

# torch's default build is for CUDA 13: compute capability 7.5 and driver 580, or later.
# CUDA 12.6 has kernels for 5.0 to 9.0, and 12.9 for the cards after those.
TORCH = $$(grep '^torch==' constraints.txt)
TORCH_BUILD = $(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null | \
	awk -F, '/^[0-9]/ && ($$1 + 0 < 7.5 || $$2 + 0 < 580) { print ($$1 + 0 < 10 ? "cu126" : "cu129"); exit }')
OTHER_TORCH = $(BIN)/pip install --quiet uv && $(BIN)/uv pip install --quiet --python $(BIN)/python \
	--torch-backend $(TORCH_BUILD) --reinstall-package torch $(TORCH)

# torch goes in first, by its exact version, so that no other package picks a build of it.
# pip would compile on one core, the libraries' own tests too. A file for a later Python may fail to compile.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(if $(TORCH_BUILD),$(OTHER_TORCH),$(BIN)/pip install --quiet --no-compile $(TORCH))
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,deepspeed]'
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
	touch $@
