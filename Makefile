PYTHON ?= python3
VENV := .venv

.PHONY: demo quick test slow lowest sites soak campaign by-hand bench docs

demo: $(VENV)/bin/dispatcher
	$(VENV)/bin/python examples/ising/sweep.py

test: $(VENV)/bin/tox
	$(VENV)/bin/tox $(if $(ARGS),-- $(ARGS))

quick: $(VENV)/bin/tox
	$(VENV)/bin/tox --notest
	NO_SERVICES=1 .tox/check/bin/pytest -n 4 -rfE -m 'not (cloud or site or slow)' $(ARGS) --ignore tests/engine/files \
		tests/engine tests/record tests/script tests/config tests/helpers tests/views tests/test_api.py

# Beside the crash sweeps and campaigns, which start many processes, a test gets only a small share of a core.
slow: lowest
	$(VENV)/bin/tox --notest
	.tox/check/bin/pytest -n 4 --timeout 1200 -m 'slow and not site' $(ARGS)

lowest: $(VENV)/bin/tox
	$(VENV)/bin/tox -e lowest

sites: $(VENV)/bin/tox
	$(VENV)/bin/tox --notest
	tests/sites/run .tox/check/bin/pytest -n 3 $(ARGS)

soak: $(VENV)/bin/dispatcher
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

campaign: $(VENV)/bin/dispatcher
	$(VENV)/bin/python -m tests.campaign $(ARGS)

by-hand: $(VENV)/bin/dispatcher
	$(VENV)/bin/python -m tests.campaign.by_hand $(ARGS)

bench: $(VENV)/bin/dispatcher
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.[aws]' pytest
	$(VENV)/bin/python -m benchmarks.run $(ARGS)

docs: $(VENV)/bin/dispatcher
	$(VENV)/bin/python -m dispatcher.loading.reference >docs/configuration-reference.md

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/dispatcher: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/bin/tox: | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet --disable-pip-version-check tox
