"""A pipeline on every Machine and Context pair."""

import pytest

from tests import backends
from tests.pipelines.study import ran_since, study
from tests.support.waiting import until


@pytest.mark.parametrize("backend", backends.every(lambda backend: backend.full))
def test_it_advances_without_a_driver_wherever_there_is_a_pool(site):
    site.write("params", "")
    tasks = study(site, "xy")
    tasks[0].forward_files.append("../params")
    site.run(tasks, exit_on_submit=True)
    if site.load_machine().context.live:
        until(lambda: site.finished() == 5)
    site.run(tasks)
    assert site.read("fit/all") == "b:x\nb:y\n" and len(ran_since(site)) == 5
    site.write("y/a/in", "Y\n")
    site.run(tasks)
    assert site.read("fit/all") == "b:x\nb:Y\n" and ran_since(site) == ["all", "ya", "yb"]
    assert site.remote_runs() == []
