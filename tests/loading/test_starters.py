"""The starter files and the reference page."""

import json
from pathlib import Path

import dargs
import jsonschema
import pytest

from dispatcher import Machine, Resources, Submission
from dispatcher.config import plugins
from dispatcher.loading import reference
from tests.config.test_reading import saved


@pytest.mark.parametrize("name", plugins.names(plugins.MACHINES))
def test_each_starter_loads_renders_and_fits_the_schemas(name, tmp_path, caplog):
    data = Submission.starter(name)
    jsonschema.validate(data, Submission.json_schema())
    for kind in (Machine, Resources):
        assert isinstance(kind.arginfo(), dargs.Argument)
        kind.arginfo().check_value(kind.arginfo().normalize_value(data[kind.__name__.lower()]), strict=True)
    Submission.submission_from_json(saved(tmp_path, json.dumps(data)))._request(None)
    assert not caplog.text
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**data, "resources": {"group_size": []}}, Submission.json_schema())


def test_the_reference_page_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs/configuration-reference.md").read_text() == reference.page(), (
        "run `make docs`"
    )
