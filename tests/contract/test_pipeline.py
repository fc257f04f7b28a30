"""A pipeline on every Machine and Context pair."""

import contextlib

import pytest

from dispatcher.engine.policies import traits_of
from tests import backends
from tests.pipelines.study import chain, ran_since, study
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


@pytest.mark.parametrize("backend", backends.every(lambda backend: backend.full))
def test_an_open_run_has_one_job_or_without_claims_one_for_each_batch(site, backend):
    submission = site.submission([], {"max_jobs": 1})
    with contextlib.closing(submission.machine), submission.open(check_interval=site.check_interval) as run:
        for task in chain(site, "x"):
            run.submit(task).result()
    assert (site.read("x/b/out"), site.ran()) == ("b:x\n", {"xa": 1, "xb": 1})
    assert len(site.state.jobs) == (1 if traits_of(submission.machine).can_claim_tasks else 2)
    assert site.remote_runs() == []
