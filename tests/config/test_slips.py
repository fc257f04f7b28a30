"""A slip is refused, what is accepted is done, and input past the limits is refused quickly."""

import json
import os
import subprocess

import pytest

from dispatcher import ConfigError, Machine, Resources, Submission, Task, TasksFailedError
from dispatcher.compat import configs
from dispatcher.compat import submission as facade
from dispatcher.helpers import paths
from dispatcher.helpers.digests import fingerprint, fingerprints_so_far

TASK = "{command: 'echo 1 >out', task_work_path: t%s}"
SLIPS = {
    "s.yaml": f"work_base: work\ntask_list: [{TASK % ', forward_file: in'}]",
    "top.yaml": f"work_base: work\nforward_common: [a]\ntask_list: [{TASK % ''}]",
    "twice.yaml": f"work_base: work\ntask_list: [{TASK % ''}]\ntask_list: [{TASK % ''}]",
    "dash.yaml": "work_base: work\ntask_list:\n- command: a\n  task_work_path: a\n  command: b\n  task_work_path: b",
    "twice.json": '{"work_base": "work", "task_list": [{"command": "a", "command": "b", "task_work_path": "t"}]}',
    "setup.yaml": f"work_base: work\nresources: {{modules_list: [sim]}}\ntask_list: [{TASK % ''}]",
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_in_a_file_is_refused_and_the_facade_only_warns(tmp_path, caplog, name):
    (tmp_path / name).write_text(SLIPS[name])
    with pytest.raises(ConfigError, match=r"unknown key \(did you mean|is given more than once"):
        Submission.submission_from_json(tmp_path / name)
    assert not caplog.text
    assert facade.Submission.submission_from_json(tmp_path / name).belonging_tasks
    assert "ignored" in caplog.text or "the last value counts" in caplog.text


def test_the_facades_tasks_tolerate_a_stray_key():
    given = {"command": "true", "task_work_path": "t", "note": "mine"}
    assert configs.Task.load_from_dict(given) == Task("true", "t")
    with pytest.raises(ConfigError, match="note: unknown key"):
        Task.load_from_dict(given)


def test_resources_may_hold_another_programs_keys(caplog):
    strays = {"exclude_list": [], "constraint_list": [], "license_list": [], "with_mpi": False, "qos": "a"}
    assert Resources.load_from_dict({"group_size": 1, **strays}) == Resources()
    assert caplog.text.count("unknown key, ignored") == len(strays)


@pytest.mark.parametrize(
    "keywords",
    [
        {"env": {"A": "1"}},
        {"kwargs": {"envs": {"A": "1"}}},
    ],
    ids=str,
)
def test_a_keyword_that_would_silently_do_nothing_is_refused(tmp_path, keywords):
    with pytest.raises(ConfigError, match=r"did you mean 'envs'|has no effect"):
        Submission(tmp_path, resources=Resources(**keywords), task_list=[Task("true", "t")]).plan()


@pytest.mark.parametrize("context", [{}, {"context_type": None}, {"context_type": ""}], ids=str)
def test_a_machine_with_a_remote_root_and_no_context_never_runs_in_place(context):
    with pytest.raises(ConfigError, match="context_type"):
        Machine.load_from_dict({"batch_type": "Shell", "remote_root": "scratch", **context})
    assert not Machine("Shell", remote_root="scratch", **context).context.in_place
    with pytest.raises(ConfigError, match="names a host"):
        Machine("Shell", remote_root="scratch", remote_profile={"hostname": "cluster"}, **context)


@pytest.mark.parametrize(
    "words", ["run s --resources a --resources=b", "run s --clean --no-clean", "logs . t -n 1 -n 2"]
)
def test_an_option_that_is_given_twice_is_refused(lab, words):
    assert "may be given only once" in lab.cli(*words.split(), status=2).stderr


@pytest.mark.parametrize("add", [Submission.register_task, lambda built, task: built.belonging_tasks.append(task)])
def test_a_task_that_a_callback_adds_is_not_dropped_without_a_word(lab, add):
    built = lab.submission([lab.task("a")])
    with pytest.raises(ConfigError, match="run it again"):
        built.run_submission(on_task_done=lambda _: add(built, lab.task("b")))
    built.belonging_tasks[1:] = []
    built.register_task(lab.task("b"))
    built.run_submission()
    assert lab.ran() == {"a": 1, "b": 1}


MANY = ", ".join(["*s"] * 300)


@pytest.mark.parametrize(
    "task",
    [
        f"{{task_work_path: t, command: [{MANY}]}}",
        f"{{task_work_path: t, command: a, params: {{a: {{b: [{MANY}]}}}}}}",
        f"{{task_work_path: t, command: a, params: {{a: [{', '.join(['{*s : 1}'] * 300)}]}}}}",
        f"{{task_work_path: t, command: a, params: {{a: !!pairs [{', '.join(['k: *s'] * 300)}]}}}}",
        "{task_work_path: 'd*', command: *s}",
    ],
    ids=["steps", "params", "keys", "pairs", "folders"],
)
def test_the_limit_on_a_file_counts_the_bytes_that_it_expands_to(tmp_path, task):
    for number in range(300):
        (tmp_path / f"d{number}").mkdir()
    text = f"work_base: {json.dumps(str(tmp_path))}\n_s: &s '{'x' * 10**6}'\ntask_list: [{task}]"
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ConfigError, match="expands to more than the limit of 256 MiB"):
        Submission.submission_from_json(tmp_path / "s.yaml")


def test_the_tags_of_steps_are_as_they_always_were():
    steps = ["a", 'é"\n', ""]
    assert list(fingerprints_so_far(steps, 8)) == [fingerprint(steps[:count], 8) for count in (1, 2, 3)]


@pytest.mark.parametrize("pattern", ["**/" * 30 + "x", "**/d/" * 15 + "**/x"], ids=["together", "apart"])
def test_many_double_stars_cost_what_one_does(lab, pattern):
    deep = "d/" * 40 + "x"
    lab.run([Task(f"mkdir -p {deep[:-2]}; echo 1 >{deep}", "t", [], [pattern], optional_files=[pattern + "y"])])
    assert lab.read(f"t/{deep}") == "1\n"


def test_links_that_go_round_in_circles_are_walked_once(tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    (tmp_path / "x").touch()
    assert [name for name, _ in paths.expand(str(tmp_path), "**/x")] == ["x"]


@pytest.fixture
def deep(lab):
    yield "d/" * 1200
    subprocess.run(["rm", "-rf", lab.work, lab.remote], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [["d"], ["**/x"], []], ids=str)
def test_no_folder_is_too_deep_to_walk(lab, deep, outputs):
    subprocess.run(["sh", "-c", f"mkdir -p t/i/{deep} && echo in >t/i/{deep}y"], cwd=lab.work, check=True)
    for word in ("first", "second"):
        lab.run([Task(f"mkdir -p {deep}; echo {word} $(cat i/{deep}y) >{deep}x", "t", ["i"], outputs)])
        assert lab.read(f"t/{deep}x") == f"{word} in\n"
    assert lab.cli("status", "--recursive", "work").stdout.count("complete") >= 1


def test_an_output_beyond_the_longest_path_fails_its_task_alone(lab, deep):
    levels = os.pathconf("/", "PC_PATH_MAX") // len(deep) + 1
    endless = Task(f"for n in $(seq {levels}); do mkdir -p {deep}; cd -P {deep}; done; : >x", "t", [], ["d"])
    with pytest.raises(TasksFailedError, match=r"1 of 2 tasks failed(.|\n)*File name too long"):
        lab.run([endless, lab.task("other")])


def test_a_variable_that_begins_with_an_underscore_is_no_comment(lab):
    task = Task('echo "$_JAVA_OPTIONS $_OWN ${_comment-none}" >out', "t", [], ["out"], resources={"envs": {"_OWN": 1}})
    lab.run([task], {"envs": {"_JAVA_OPTIONS": "-Xmx1g", "_comment": "mine"}})
    assert lab.read("t/out") == "-Xmx1g 1 none\n"


def test_sshs_own_word_for_host_keys_is_refused_in_a_profile():
    with pytest.raises(ConfigError, match="StrictHostKeyChecking: unknown key"):
        Machine("Shell", "SSH", remote_root="/r", remote_profile={"hostname": "h", "StrictHostKeyChecking": "yes"})
