"""A Bohrium job in an image with only bash and coreutils, and its checkpoints when the node goes."""

import pytest

from dispatcher import Task, TasksFailedError
from tests.backends.bohrium import serving
from tests.standins import bohrium as standin
from tests.support.waiting import until

pytestmark = pytest.mark.cloud
NO_RETRY = {"retry_count": 0}


@pytest.fixture
def platform(lab):
    with serving(lab, "Bohrium") as made:
        yield made


@pytest.fixture
def bare(platform):
    platform.use_bare_image()
    return platform


def counting(lab, last, between):
    """Each attempt counts one further, in a file of a new name, and does `between` unless it has reached `last`."""
    command = (
        'mkdir -p "my state"; n=$(($(cat "my state"/* 2>/dev/null || :) + 1)); '
        'rm -f "my state"/*; echo $n >"my state/$n"; '
        f"{lab.note('n$n')}; [ $n -ge {last} ] || {{ {between}; }}; echo $n >out"
    )
    return Task(command, "t", [], ["out"], checkpoint_files=["my state"])


def with_a_copy(lab, platform, tasks, resources=None):
    """A running job that has set its task's checkpoint aside."""
    lab.run(tasks, resources, NO_RETRY, exit_on_submit=True)
    (job,) = platform.started
    until(lambda: any(path.stat().st_size for path in job.folder.glob("dispatcher-job/checkpoints/*/sums")))
    return job


def test_folders_links_and_common_outputs_come_home(lab, bare):
    command = "mkdir d; echo 1 >d/a; ln -s nowhere d/b; echo 2 >x.dat; echo 3 >../all"
    lab.run([Task(command, "t", [], ["d", "*.dat"])], submission={"backward_common_files": ["all"]})
    assert [lab.read(name) for name in ("t/d/a", "t/x.dat", "all")] == ["1\n", "2\n", "3\n"]
    assert (bare.started[0].folder / "STDOUTERR").read_text() == ""


def test_an_output_that_is_still_being_written_is_no_result(lab, bare):
    with pytest.raises(TasksFailedError, match="background"):
        lab.run([Task("sleep 30 >out &", "t", [], ["out"])], machine=NO_RETRY)


def test_what_the_image_lacks_is_named(lab, platform):
    platform.use_bare_image(without=["mv", "tail"])
    with pytest.raises(TasksFailedError, match="this image lacks mv tail"):
        lab.run(lab.tasks(1), machine=NO_RETRY)


def test_without_tar_a_retry_repeats_finished_steps_and_says_why(lab, bare, caplog):
    steps = [f"{lab.note('one')}; echo 1 >mid", "[ $DISPATCHER_ATTEMPT = 2 ] && cp mid out"]
    lab.run([Task(steps, "t", [], ["out"])])
    assert (lab.ran(), lab.read("t/out")) == ({"one": 2}, "1\n")
    assert "this image lacks tar" in caplog.text


def test_only_the_last_checkpoint_goes_on_and_comes_home(lab, bare):
    with pytest.raises(TasksFailedError):
        lab.run([counting(lab, 9, "exit 1")], machine={"retry_count": 2})
    assert lab.ran() == {"n1": 1, "n2": 1, "n3": 1}
    assert [path.name for path in (lab.work / "t/my state").iterdir()] == ["3"]
    lab.run([counting(lab, 9, "exit 1")], machine={"retry_count": 0}, exit_on_submit=True)
    lab.wait_for("n4")


@pytest.mark.parametrize(("folder", "pattern"), [("t", "state"), (".", "**/state")])
def test_a_checkpoint_keeps_its_mode_and_time(lab, platform, folder, pattern):
    first = "echo 1 >state; chmod 750 state; touch -d @1000000000 state; exit 1"
    command = f"[ -e state ] || {{ {first}; }}; stat -c '%a %Y' state >out"
    lab.run([Task(command, folder, [], ["out"], checkpoint_files=[pattern])])
    assert lab.read(f"{folder}/out") == "750 1000000000\n"


def test_a_checkpoint_and_a_finished_step_go_to_the_retry_together(lab, platform):
    last = counting(lab, 3, "exit 1")
    lab.run([Task([lab.note("one"), last.command], "t", [], ["out"], checkpoint_files=["my state"])])
    assert lab.ran() == {"one": 1, "n1": 1, "n2": 1, "n3": 1}


@pytest.mark.parametrize(
    ("given", "others", "sent"),
    [
        ({}, 0, (["dispatcher-job/checkpoints"], 5, 3)),
        ({}, 1, (None, None, 0)),
        ({"max_reschedule_times": 0}, 0, (None, None, 0)),
        ({"max_reschedule_times": 1, "checkpoint_time": 20}, 1, (["dispatcher-job/checkpoints"], 20, 1)),
        ({"checkpoint_files": "x"}, 0, (["x", "dispatcher-job/checkpoints"], 5, None)),
    ],
)
def test_the_platform_is_asked_to_restart_a_job_where_that_pays(lab, platform, given, others, sent):
    profile = lab.machine["remote_profile"]
    profile["input_data"] = {**profile["input_data"], **given}
    platform.holding = True
    lab.run([counting(lab, 1, ":"), *lab.tasks(others)], {"group_size": 0}, exit_on_submit=True)
    assert tuple(map(platform.started[0].body.get, ("checkpointFiles", "checkpointTime", "maxRescheduleTimes"))) == sent


def test_walltime_after_progress_spends_no_retry(lab, bare):
    lab.run([counting(lab, 2, lab.gate())], {"walltime": "2s"}, NO_RETRY)
    assert (lab.read("t/out"), lab.state.listed[0].retries_spent) == ("2\n", 0)
    assert not (lab.work / "t/my state").exists()


@pytest.mark.parametrize("ending", ["reclaim", "time_out"])
def test_a_job_that_is_killed_outright_returns_its_last_copy(lab, bare, ending):
    tasks, resources = [lab.task("done"), counting(lab, 2, lab.gate())], {"group_size": 0}
    job = with_a_copy(lab, bare, tasks, resources)
    getattr(bare, ending)(job)
    until(lambda: job.status == standin.FAILED)
    lab.open()
    lab.run(tasks, resources, NO_RETRY)
    assert (lab.ran(), lab.read("t/out")) == ({"done": 1, "n1": 1, "n2": 1}, "2\n")


@pytest.mark.parametrize(("cut_short", "ran"), [(False, {"n1": 1, "n2": 1}), (True, {"n1": 2})])
def test_a_job_that_the_platform_starts_again_goes_on_from_a_whole_copy(lab, bare, cut_short, ran):
    tasks = [counting(lab, 2, lab.gate())]
    job = with_a_copy(lab, bare, tasks)
    bare.sync(job)
    if cut_short:
        job.synced.update({name: b"7" for name in job.synced if name.endswith("my state/1")})
    bare.reclaim(job, keep_files=False)
    until(lambda: sum(lab.ran().values()) == 2)
    lab.open()
    lab.run(tasks, machine=NO_RETRY)
    assert (lab.ran(), len(bare.started)) == (ran, 1)


def test_a_restart_with_the_whole_folder_repeats_no_finished_task(lab, bare):
    profile = lab.machine["remote_profile"]
    profile["input_data"] = {**profile["input_data"], "checkpoint_files": "sync_files", "max_reschedule_times": 1}
    tasks, resources = [lab.task("done"), counting(lab, 2, lab.gate())], {"group_size": 0}
    job = with_a_copy(lab, bare, tasks, resources)
    bare.sync(job)
    bare.reclaim(job)
    lab.run(tasks, resources, NO_RETRY)
    assert (lab.ran(), lab.read("done/out"), len(bare.started)) == ({"done": 1, "n1": 1, "n2": 1}, "done", 1)
    assert (job.folder / "STDOUTERR").read_text() == ""
