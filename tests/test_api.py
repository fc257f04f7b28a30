"""The Python interface."""

import asyncio
import copy
import json
import logging
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings

import dispatcher
from dispatcher import ConfigError, JobStatus, Machine, Resources, Submission, Task
from tests.script.test_runner import TEXT


def test_importing_and_loading_configs_make_no_file_and_import_no_sdk(tmp_path):
    program = (
        "import sys, dispatcher, logging; dispatcher.Machine.arginfo(); dispatcher.Resources.arginfo();"
        "dispatcher.Machine('Slurm', 'SSH', remote_root='/r', remote_profile={'hostname': 'h'});"
        "print({'paramiko', 'boto3', 'oss2', 'google.auth', 'kubernetes', 'rich', 'click'}"
        "& set(sys.modules),"
        "logging.getLogger('dispatcher').handlers, logging.root.handlers)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env={"HOME": str(tmp_path)})
    assert (output, list(tmp_path.iterdir())) == (b"set() [] []\n", [])


def test_windows_is_refused_with_a_pointer_to_wsl():
    program = "import sys; sys.platform = 'win32'; import dispatcher.cli"
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "does not run on Windows" in said and "WSL" in said


def test_running_leaves_logging_signals_and_random_state_as_they_were(lab):
    def globals_():
        loggers = [
            (each.level, list(each.handlers), each.propagate) for each in map(logging.getLogger, ("", "dispatcher"))
        ]
        return random.getstate(), loggers, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before = globals_()
    lab.run(lab.tasks(3), {"group_size": 2})
    assert globals_() == before


def test_every_exported_error_is_of_one_family():
    errors = [getattr(dispatcher, name) for name in dispatcher.__all__ if name.endswith("Error")]
    assert len(errors) > 3 and all(issubclass(each, dispatcher.DispatcherError) for each in errors)
    error = pickle.loads(pickle.dumps(dispatcher.TasksFailedError("text", ["failure"])))
    assert (str(error), error.failures) == ("text", ["failure"])


def test_machine_and_resources_may_be_left_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Submission("work", task_list=[Task("echo hi", Path("t"))]).run_submission()
    assert (tmp_path / "work/t/log").read_text() == "hi\n"


def test_changes_before_running_take_effect_and_the_result_round_trips(lab):
    submission = lab.submission(lab.tasks(3, 'echo "$A" >>in'), {"group_size": 2})
    submission.resources.envs["A"] = None
    submission.belonging_tasks[2].backward_files = [Path("in")]
    result = submission.run_submission()
    assert (lab.read("t0/out"), lab.read("t2/in")) == ("t0None\n", "t2None\n")
    again = Submission.deserialize(json.loads(json.dumps(result)))
    assert again == submission == copy.deepcopy(submission)
    assert again.submission_hash == submission.submission_hash
    assert [(len(job.job_task_list), job.job_state) for job in again.belonging_jobs] == [
        (2, JobStatus.finished),
        (1, JobStatus.finished),
    ]
    assert submission["resources"]["group_size"] == submission.resources["group_size"] == 2


def test_on_task_done_is_called_as_each_result_comes_home(lab):
    seen = []

    def done(result):
        seen.append((result.name, result.state, (lab.work / result.task_work_path / "out").exists()))
        lab.open()

    tasks = [lab.task("first"), lab.task("bad", f"{lab.gate()}; exit 1")]
    with pytest.raises(dispatcher.TasksFailedError):
        lab.run(tasks, {"group_size": 0}, on_task_done=done)
    assert seen == [("first", "done", True), ("bad", "failed", False)]


def test_async_submissions_run_side_by_side_and_cancelling_one_leaves_its_jobs(lab):
    first, second = (lab.submission([task]) for task in lab.tasks(2, lab.gate()))

    async def both():
        running = [asyncio.create_task(each.async_run_submission()) for each in (first, second)]
        await asyncio.to_thread(lab.wait_for, "t0", "t1")
        running[0].cancel()
        await asyncio.wait(running[:1])
        lab.open()
        await asyncio.gather(running[1], first.async_run_submission())

    asyncio.run(both())
    assert (lab.ran(), len(list(lab.remote.iterdir()))) == ({"t0": 1, "t1": 1}, 2)


@pytest.mark.parametrize(
    ("task", "error", "words"),
    [
        (Task("x", "t", ["absent"]), FileNotFoundError, r"task 1 \(t\): input absent is not in"),
        (Task("x", "t", ["*.none"]), FileNotFoundError, r"input \*.none"),
        (Task("x", "../t"), ValueError, r"task 1 \(../t\): task_work_path '../t' leaves the work dir"),
        (Task("x", "t", ["/etc/passwd"]), ValueError, "forward_files entry '/etc/passwd' leaves"),
        (Task("x", "t", [], ["a\\..\\..\\b"]), ValueError, "backward_files entry"),
        (Task("x", "t", outlog="/dev/null"), ValueError, "outlog"),
        (Task("x", ".", [], [".dispatcher"]), ValueError, "holds the run's record"),
        (Task("x", "link", [], ["out"]), FileNotFoundError, "link is a link to .*unmounted, which is not there"),
        (Task([], "t"), ValueError, "command must be"),
        ({"command": "x"}, ValueError, "task 1 must be a Task"),
    ],
)
def test_a_bad_task_is_refused_by_name_before_anything_is_sent(lab, task, error, words):
    (lab.work / "link").symlink_to(lab.shared / "unmounted")
    with pytest.raises(error, match=words) as caught:
        lab.run([lab.task("good"), task])
    assert isinstance(caught.value, dispatcher.DispatcherError)
    assert not list(lab.remote.iterdir())


@pytest.mark.parametrize("options", [{"clean": "maybe"}, {"on_change": "ask"}, {"check_interval": -1}])
def test_a_bad_argument_is_refused(lab, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        lab.run(lab.tasks(1), **options)


def test_the_constructors_give_the_documented_defaults():
    machine = Machine(batch_type="slurm", context_type="local", remote_root="r")
    assert (type(machine).__name__, machine.retry_count, machine.remote_profile["symlink"]) == ("Slurm", 3, False)
    assert Resources(1, 4, 0, "q", 2, gpu_usage=True, kwargs={"a": 1}).kwargs == {"a": 1, "gpu_usage": True}
    assert Task.load_from_dict({"command": "x", "task_work_path": "t"}) == Task("x", "t", [], [], "log", "err")
    assert Task.load_from_dict({"command": "x", "task_work_path": "t", "outlog": None}).outlog is None


def test_map_makes_a_task_for_each_folder_or_parameter_set():
    by_folder = Task.map(Task("run {name} ${HOME} | awk '{print}'", ".", ["{name}.in"]), ["a/x y", Path("b")])
    assert by_folder == [
        Task("run 'x y' ${HOME} | awk '{print}'", "a/x y", ["x y.in"]),
        Task("run b ${HOME} | awk '{print}'", "b", ["b.in"]),
    ]
    assert Task.map(["a {T:.1f}", "b {index}"], [{"T": 2}], backward_files=["o"]) == [
        Task(["a 2.0", "b 0"], "task.000000", [], ["o"])
    ]


@pytest.mark.parametrize(
    "template", ["echo {temprature}", "cat <<END\n{temperature}\nEND", "echo `echo {temperature}`"]
)
def test_map_refuses_a_typo_and_what_it_cannot_quote(template):
    with pytest.raises(ConfigError, match=r"Task\.map"):
        Task.map(template, [{"temperature": "$(x)"}])


@settings(max_examples=100)
@given(TEXT.filter(lambda text: "\r" not in text))
def test_map_keeps_any_value_text_wherever_it_stands(value):
    template = """# it's\nprintf '%s|' {v} "a {v}" 'b {v}' "$(printf %s. {v})" \\'{v}"""
    (task,) = Task.map(template, [{"v": value}])
    printed = subprocess.check_output(["bash", "-c", task.command]).decode()
    assert printed == f"{value}|a {value}|b {value}|{value}.|'{value}|"


def test_a_path_is_accepted_wherever_text_names_a_file(lab):
    script = lab.write("my run.sh", '#!/bin/sh\necho "$DATA" >out')
    script.chmod(0o755)
    header = lab.write("header", "#!/bin/bash\n# {kwargs[image]} {kwargs[more][0][file]}")
    resources = Resources(
        envs={"DATA": Path("/data")},
        source_list=[lab.write("my rc")],
        strategy={"customized_script_header_template_file": header},
        kwargs={"image": Path("/images/a.sif")},
    )
    resources.kwargs["more"] = ({"file": Path("b")},)
    machine = Machine("Shell", "Local", lab.root, lab.remote, commands={"submit": Path("/bin/true")})
    machine.remote_profile["mount_path"] = lab.remote
    task = Task(script, Path("t"), backward_files=[Path("out")], outlog=Path("o"), task_name=Path("t"))
    submission = Submission(Path("work"), machine, resources, task_list=[task], success_file=Path("done"))
    assert submission.plan().script.startswith("#!/bin/bash\n# /images/a.sif b\n")
    data = json.loads(json.dumps(submission.run_submission()))
    assert (lab.read("t/out"), data["resources"]["kwargs"]["image"]) == ("/data\n", "/images/a.sif")
    assert Submission.deserialize(data) == submission


def test_a_value_that_no_record_can_hold_is_named_before_anything_is_sent(lab):
    with pytest.raises(ConfigError, match=r"resources.kwargs.nodes\[0\]: expected text.*got a set"):
        lab.run(lab.tasks(1), {"kwargs": {"nodes": [{1, 2}]}})
    assert not list(lab.remote.iterdir())


def test_every_list_of_files_can_be_appended_to():
    task, other = Task("true", "a"), Task("true", "b")
    keys = ("forward_files", "backward_files", "optional_files", "checkpoint_files")
    for key in keys:
        getattr(task, key).append(key)
    assert [task.serialize()[key] for key in keys] == [[key] for key in keys]
    assert [getattr(other, key) for key in keys] == [[]] * 4
