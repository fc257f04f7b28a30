"""Runs that have names, and several runs in one place."""

import json

import pytest

from dispatcher import ChangeError, ConfigError, JobRecord, Submission, Task, TasksFailedError


def named(name):
    return {"submission": {"name": name}}


def test_a_name_picks_the_record_and_selects_it_in_commands(lab):
    for name, content in (("iter1/md", "1"), ("iter2/md", "2")):
        lab.write("t/in", content)
        lab.run([lab.task("t", "echo loss=$(cat in)", outputs=["out", "log"])], **named(name))
    lab.run([lab.task("other")], **named("iter1/md"))
    assert [record.name for record in JobRecord.find(lab.work)] == ["iter1/md", "iter2/md"]
    assert "work (iter1/md): complete" in lab.cli("status", "work").stdout
    assert lab.cli("metrics", "work", "loss", "--csv", "--name", "iter2/md").stdout == "task,state,loss\nt,done,2\n"
    assert "it has iter1/md, iter2/md" in lab.cli("status", "work", "--name", "x", status=2).stderr


def test_naming_a_run_that_had_no_name_repeats_nothing(lab):
    tasks = lab.tasks(2, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lab.open()
    lab.run(tasks, **named("md"))
    lab.run(tasks)
    assert (lab.record.name, lab.ran()) == ("md", {"t0": 1, "t1": 1})


def test_two_names_do_not_write_one_file_at_once(lab):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True, **named("a"))
    with pytest.raises(ChangeError, match="would write where the unfinished"):
        lab.run(tasks, **named("b"))


def test_once_skips_a_run_that_has_ever_completed_whatever_became_of_its_files(lab):
    tasks = [lab.task("t", f"[ -e {lab.shared}/go ] || exit 1")]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, machine={"retry_count": 0}, once=True, **named("md"))
    lab.open()
    lab.run(tasks, once=True, **named("md"))
    (lab.work / "t").rename(lab.work / "moved")
    lab.run(tasks, once=True, **named("md"))
    lab.cli("run", lab.file(tasks, name="md"), "--once")
    assert lab.ran() == {"t": 2}
    with pytest.raises(ConfigError, match="once needs a name"):
        lab.run(tasks, once=True)


def test_a_task_name_that_fits_two_runs_is_refused_with_the_choices(lab):
    lab.run([Task("echo folder", "0", [], ["log"])], **named("first"))
    lab.run([Task("echo index", "a", [], ["log"])], **named("second"))
    error = lab.cli("logs", "work", "0", status=2).stderr
    assert "--name first    for task 0 ('echo folder')" in error and "--name second    for task a" in error
    assert lab.cli("logs", "work", "0", "--name", "first", "--out").stdout == "folder\n"
    assert lab.cli("logs", "work", "a", "--out").stdout == "index\n"


def test_a_subset_says_that_more_tasks_have_results(lab):
    tasks = [Task(f"echo x={i}", f"t{i}", [], ["log"]) for i in range(6)]
    lab.run(tasks)
    lab.run(tasks[:2])
    assert "4 more have results from earlier runs; --all shows them" in lab.cli("status", "work").stdout
    assert "4 more have results" in lab.cli("metrics", "work", "x").stderr
    assert "t5" in lab.cli("status", "work", "--all").stdout
    rows = json.loads(lab.cli("metrics", "work", "x", "--all", "--json").stdout)
    assert [row["values"]["x"] for row in rows] == list(range(6))


def test_status_and_usage_cover_every_work_dir_below_a_folder(lab):
    for folder in ("iter.0/md", "iter.1/fp"):
        submission = lab.submission([Task("true", "t")])
        submission.work_base = lab.work / folder
        submission.run_submission()
    lines = [line.split() for line in lab.cli("status", "work", "-r").stdout.splitlines()[1:]]
    assert lines == [[f"work/{folder}", "complete", "1/1", "done"] for folder in ("iter.0/md", "iter.1/fp")]
    assert [line.split()[0] for line in lab.cli("usage", "-r").stdout.splitlines()] == [
        "run",
        "work/iter.0/md",
        "work/iter.1/fp",
        "all",
    ]
    found = json.loads(lab.cli("usage", "-r", "--json").stdout)
    assert found["core_hours"]["total"] == sum(run["core_hours"]["total"] for run in found["runs"]) > 0


def test_what_a_new_command_has_written_over_is_not_shown_as_the_old_ones(lazy, caplog):
    def stage(value, output):
        lazy.run([Task(f"echo x={value} | tee {output}", "t", [], [output])])

    stage(1, "first"), stage(2, "first")
    assert "a new command replaces the earlier results of 1 task" in caplog.text
    assert [row["values"]["x"] for row in lazy.record.metrics("x", file="first", unlisted=True)] == [2]
    both = [Task("echo x=2 | tee first", "t", [], ["first"]), Task("echo x=3 | tee second", "t", [], ["second"])]
    lazy.run(both)
    lazy.run(both[1:])
    for file, of_the_earlier in (("first", 2), (None, None)):  # The two share a log.
        assert lazy.record.metrics("x", file=file, unlisted=True)[1]["values"]["x"] == of_the_earlier


def test_a_new_command_that_leaves_the_last_ones_output_fails_however_soon_it_follows(lazy):
    lazy.run([Task("echo 1 >result", "t", [], ["result"])])
    with pytest.raises(TasksFailedError, match="missing output 'result'"):
        lazy.run([Task("echo 2 >reslt", "t", [], ["result"])])


def test_forgetting_the_machine_after_a_completed_run_is_pointed_out(slurm, caplog):
    slurm.run(slurm.tasks(1))
    Submission(slurm.work, task_list=slurm.tasks(2)).run_submission()
    assert "no machine was given, so tasks run on this one; the last run was on Slurm" in caplog.text
    assert "has no machine" in slurm.cli("check", slurm.write("s.yaml", "task_list: []"), status=2).stderr
