"""Code written for dpdispatcher, in the ways that its users call it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from dispatcher import Task, TasksFailedError
from dispatcher.compat import Dispatcher
from tests.backends import aws, bohrium
from tests.compat.code import building
from tests.support.waiting import until

WHOSE = "import dpdispatcher; print(dpdispatcher.Task.__module__)"


def test_exec_and_install_win_over_the_real_package_also_in_children(lab, peers):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WHOSE!r}])"

    def python(code):
        return subprocess.run([sys.executable, "-c", code], cwd=lab.root, capture_output=True, text=True)

    assert python(WHOSE).stdout.startswith("dpdispatcher.")
    assert lab.cli("exec", sys.executable, "-c", child).stdout == "dispatcher.compat.configs\n"
    assert (
        python(f"import dispatcher.compat as c; c.install(); {WHOSE}; {child}").stdout
        == "dispatcher.compat.configs\n" * 2
    )
    assert "imported already" in python("import dpdispatcher, dispatcher.compat as c; c.install()").stderr
    lab.cli("exec", "sh", "-c", "exit 42", status=42)
    assert "Usage: dpdisp" in lab.cli("exec", "sh", "-c", "dpdisp").stdout
    assert "Usage: dpdisp" in lab.cli("exec", sys.executable, "-m", "dpdispatcher").stdout


def test_the_import_paths_and_members_in_use(workflow):
    assert "all there" in workflow("""
        import dargs, dpdispatcher, logging, pickle, pytest
        from dpdispatcher.submission import Submission, Task, Resources, Machine
        from dpdispatcher.machine import Machine
        from dpdispatcher.utils.job_status import JobStatus
        from dpdispatcher.dlog import dlog
        from dpdispatcher.dpcloudserver.client import RequestInfoException
        from dpdispatcher.utils.record import record
        from dpdispatcher.arginfo import machine_dargs, resources_dargs, task_dargs

        assert dlog is logging.getLogger("dpdispatcher") and issubclass(RequestInfoException, Exception)
        assert all(isinstance(each(), dargs.Argument) for each in (machine_dargs, resources_dargs, task_dargs))
        assert JobStatus.finished == 5 and dpdispatcher.Job and dpdispatcher.__version__ and record.record_directory
        machine = Machine.load_from_dict(MACHINE)
        assert isinstance(machine, Machine) and machine.serialize()["context_type"] == "LocalContext"
        assert machine.context.init_local_root and pickle.loads(pickle.dumps(machine)) == machine
        with pytest.raises(dargs.dargs.ArgumentKeyError):
            Machine.load_from_dict({})
        with pytest.raises(RuntimeError):
            Submission("work", machine, Resources(1, 1, 0, "", 1)).run_submission()
        print("all there")
    """)


def test_a_submission_built_piece_by_piece_as_dpti_does(lab, workflow):
    lab.tasks(2)
    workflow("""
        submission = Submission("work", resources=Resources(1, 1, 0, "", 2), previous_submission_hash="0" * 40)
        submission.bind_machine(Machine(**MACHINE))
        submission.register_task(Task.deserialize(Task("cat in >out", "t0/", ["in"], ["out"]).serialize()))
        submission.register_task_list([Task("cat in >out", "t1/", [".//in"], ["out"])])
        submission.generate_jobs()
        assert len(submission.serialize()["belonging_jobs"]) == 1 and len(submission.submission_hash) == 40
        submission.run_submission()
        assert [submission.machine.get_exit_code(job) for job in submission.belonging_jobs] == [0]
    """)
    assert lab.read("t1/out") == "t1"


def test_polling_from_other_processes_by_the_hash_alone(lab, workflow):
    tasks = [lab.task("t0", lab.gate()), lab.task("none", outputs=[])]
    key = workflow(
        building(tasks) + "submission.run_submission(exit_on_submit=True); print(submission.submission_hash)"
    )
    poll = f"""
        import json
        content = Machine.load_from_dict(MACHINE).context.read_file({key.strip()!r} + ".json")
        submission = Submission.deserialize(submission_dict=json.loads(content))
        submission.update_submission_state()
        if submission.check_all_finished():
            submission.run_submission(exit_on_submit=True)
        print(submission.belonging_jobs[0].job_state.name, submission.check_all_finished())
    """
    lab.wait_for("t0")
    assert workflow(poll) == "running False\n"
    lab.open()
    until(lambda: workflow(poll) == "finished True\n")
    assert workflow(poll) == "finished True\n"
    assert (lab.ran(), lab.read("t0/out"), lab.remote_runs()) == ({"t0": 1, "none": 1}, "t0", [])


@pytest.mark.parametrize("ratio", [0, 0.4])
def test_a_caller_that_runs_the_loop_itself(lab, workflow, ratio):
    tasks = [lab.task("flaky", '[ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1'), lab.task("none", outputs=[])]
    tasks.append(lab.task("last", lab.gate() if ratio else ""))
    lab.machine["remote_root"] = str(lab.root / "unused")
    loop = f"""
import time
machine.context.temp_remote_root = {str(lab.remote)!r}
submission.generate_jobs()
submission.try_recover_from_json()
submission.update_submission_state()
submission.upload_jobs()
submission.handle_unexpected_submission_state()
submission.submission_to_json()
while not submission.check_all_finished():
    if {ratio} and submission.check_ratio_unfinished({ratio}):
        submission.remove_unfinished_tasks()
        break
    time.sleep(0.1)
    submission.update_submission_state()
    submission.handle_unexpected_submission_state()
submission.handle_unexpected_submission_state()
submission.try_download_result()
submission.clean_jobs()
print(len(submission.belonging_tasks))
"""
    assert workflow(building(tasks) + loop) == ("2\n" if ratio else "3\n")
    assert (lab.ran(), lab.read("flaky/out")) == ({"flaky": 2, "none": 1, "last": 1}, "flaky")
    assert (list(lab.remote.iterdir()), (lab.root / "unused").exists()) == ([], False)


def test_a_sigterm_handler_can_cancel_the_run_as_dflow_does(slurm, workflow):
    handler = "import signal, sys\nsignal.signal(15, lambda *_: (submission.remove_unfinished_tasks(), sys.exit(9)))\n"
    driver = workflow(
        building(slurm.tasks(2, slurm.gate())) + handler + "submission.run_submission(clean=False)", wait=False
    )
    slurm.wait_for("t0", "t1")
    driver.send_signal(signal.SIGTERM)
    assert driver.wait() == 9, driver.stdout.read()
    until(lambda: not slurm.live_jobs())


def test_removing_unfinished_tasks_returns_only_once_another_programs_driver_has_stopped(lab, workflow):
    program = building(lab.tasks(2, lab.gate()))
    driver = workflow(program + "submission.run_submission(clean=False)", wait=False)
    lab.wait_for("t0", "t1")
    driver.send_signal(signal.SIGSTOP)
    remover = workflow(program + "submission.remove_unfinished_tasks()", wait=False)
    try:
        until(lambda: not lab.live_jobs())
        with pytest.raises(subprocess.TimeoutExpired):  # The driver may have a submit under way.
            remover.wait(2)
    finally:
        driver.send_signal(signal.SIGCONT)
    assert remover.wait() == 0, remover.stdout.read()
    assert lab.state.ending.value == "cancelled"


def test_dpdisp_submit_and_submission(lab):
    tasks = [lab.task("good", lab.gate()), lab.task("bad", f"{lab.gate()}; echo why >&2; exit 1")]
    (lab.root / "r.json").write_text('{"group_size": 2}')
    file = lab.file(tasks, {"$ref": "r.json"}, {"retry_count": 0})
    assert "--allow-ref" in lab.cli("exec", "dpdisp", "submit", file, status=2).stderr
    submit = ["exec", "dpdisp", "submit", file, "--allow-ref"]
    lab.cli(*submit, "--dry-run")
    assert not lab.state.jobs
    key = lab.cli(*submit, "--exit-on-submit", "--continue-on-failure", "--no-clean").stdout.split()[-1]
    lab.open()
    until(lambda: not lab.live_jobs())
    lab.cli(
        "exec",
        "dpdisp",
        "submission",
        key,
        "--download-finished-task",
        "--download-terminated-log",
        "--reset-fail-count",
    )
    assert (lab.read("good/out"), lab.read("bad/err"), lab.record.tasks()[1].state) == ("good", "why\n", "pending")
    lab.cli("exec", "dpdisp", "submission", key, "--clean")
    assert not lab.remote_runs()
    assert "no submission" in lab.cli("exec", "dpdisp", "submission", key, "--clean", status=2).stderr


@pytest.mark.parametrize("program", [["run"], ["exec", "dpdisp", "run"]])
def test_a_script_with_a_pep_723_block(lab, program):
    lab.tasks(2)
    block = f"""/// script
[tool.dpdispatcher]
work_base = "work"
[tool.dpdispatcher.machine]
batch_type = "Shell"
context_type = "Local"
remote_root = "remote"
remote_profile = {{password = "hush"}}
[[tool.dpdispatcher.task_list]]
command = {json.dumps(sys.executable)}
task_work_path = "t*"
forward_files = ["in"]
backward_files = ["log"]
///"""
    (lab.root / "job.py").write_text(
        "".join(f"# {line}\n" for line in block.splitlines()) + "print(open('in').read())\n"
    )
    lab.cli(*program, "job.py")
    assert (lab.read("t0/log"), lab.read("t1/log")) == ("t0\n", "t1\n")
    assert "hush" not in next(lab.work.glob("script_*.py")).read_text()


def test_dpgen_runs_unmodified_on_slurm_through_a_kill(slurm, peers, workflow):
    (slurm.root / "graph.pb").write_text("model")
    os.symlink(slurm.root / "graph.pb", slurm.work / "graph.pb")
    names = [f"task.{i:03}" for i in range(4)]
    for name in names:
        (slurm.work / name / "traj").mkdir(parents=True)
        (slurm.root / f"{name}.lmp").write_text(name)
        os.symlink(slurm.root / f"{name}.lmp", slurm.work / name / "conf.lmp")
    wait = f"if grep -q '[23]$' conf.lmp; then {slurm.gate()}; fi"
    command = f"{slurm.note('$(cat conf.lmp)')}; {wait}; cat conf.lmp ../graph.pb >traj/0.lammpstrj; echo a; echo b >&2"
    code = f"""
        from dpgen.dispatcher.Dispatcher import make_submission
        from dpgen.generator.arginfo import run_mdata_arginfo

        resources = {{"number_node": 1, "cpu_per_node": 1, "gpu_per_node": 0, "queue_name": "debug", "group_size": 1}}
        part = {{"command": "lmp", "machine": MACHINE, "resources": resources}}
        schema = run_mdata_arginfo()
        schema.check_value(schema.normalize_value(dict.fromkeys(["train", "model_devi", "fp"], part)), strict=True)
        assert "remote_root" in schema.gen_doc()
        make_submission(
            MACHINE, resources, commands=[{command!r}], work_path="work", run_tasks={names}, group_size=1,
            forward_common_files=["graph.pb"], forward_files=["conf.lmp", "traj"], backward_files=["md.log", "traj"],
            outlog="md.log", errlog="md.log",
        ).run_submission()
    """
    first = workflow(code, wait=False)
    until(lambda: first.poll() is not None or len(list(slurm.work.glob("*/traj/0.lammpstrj"))) == 2)
    first.kill()
    assert first.wait() == -signal.SIGKILL, first.stdout.read()
    slurm.open()
    workflow(code)
    assert slurm.ran() == dict.fromkeys(names, 1)
    for name in names:
        assert (slurm.read(f"{name}/traj/0.lammpstrj"), slurm.read(f"{name}/md.log")) == (f"{name}model", "a\nb\n")


ORDINARY = {
    "files": (
        [
            Task(
                "mkdir -p o/p; cat *.in d/x ../c/y >o/p/z; echo 1 >a.dat; echo 2 >b.dat; : >skip; echo s >../sum",
                "t",
                ["*.in", "d"],
                ["o", "*.dat"],
            )
        ],
        {},
    ),
    "logs": (
        [
            Task("echo a; echo b >&2", "t", ["1.in"], ["both"], "both", "both"),
            Task("echo c; echo d >&2; echo s >sum", "./", [], ["log", "err"]),
        ],
        {"group_size": 0},
    ),
    "environment": (
        [Task('f >out; env | grep -E "^(DPDISP|MY_)" | sort >>out; echo s >$REMOTE_ROOT/sum', "t", ["1.in"], ["out"])],
        {
            "cpu_per_node": 3,
            "queue_name": "q",
            "envs": {"MY_A": "a b", "MY_B": [1, 2], "MY_C": True},
            "prepend_script": ["f() { echo f; }"],
        },
    ),
    "retry": ([Task("echo s >../sum; echo try; [ -e once ] || { touch once; false; }", "t", ["1.in"], ["log"])], {}),
}


@pytest.mark.parametrize("context", ["LocalContext", "LazyLocalContext"])
@pytest.mark.parametrize("case", ORDINARY)
def test_both_packages_leave_the_same_files(lab, peers, workflow, case, context):
    tasks, resources = ORDINARY[case]
    lab.machine["context_type"] = context
    code = building(tasks, f"Resources.load_from_dict({ {'group_size': 1, **resources}!r})")
    code += "submission.forward_common_files = ['c']; submission.backward_common_files = ['sum']\n"
    left = []
    for ours in (False, True):
        for name in ("t/1.in", "t/2.in", "t/d/x", "c/y"):
            lab.write(name, name)
        workflow(code + "submission.run_submission(check_interval=0.2)", ours)
        files = {str(path.relative_to(lab.work)): path for path in lab.work.rglob("*") if path.is_file()}
        # Each package's own files are hidden, or named by a hash.
        left.append({name: path.read_text() for name, path in files.items() if name[0] != "." and len(path.name) < 40})
        lab.work.rename(lab.root / f"left by {ours}")
    assert left[0] == left[1]
    assert "sum" in left[0] and len(left[0]) > 5


def old_arguments(lab, steps):
    lab.tasks(2)
    lab.write("common", "c")
    resources = {"numb_node": 1, "task_per_node": 2, "time_limit": "0:10:0", "submit_wait_time": 0, "mem_limit": -1}
    return {**resources, "exclude_list": []}, steps, lab.work, ["t0", "t1"], 2, ["common"], ["in"], ["out"]


def test_the_old_dispatcher_class_submits_polls_and_marks_failures(slurm):
    steps = [f"{slurm.gate()}; echo $SLURM_NTASKS | cat in ../common - >out", "grep -q t0 in"]
    old = Dispatcher({"batch": "slurm", "work_path": str(slurm.remote)})
    old.machine.retry_count = 0
    handle = old.submit_jobs(*old_arguments(slurm, steps))
    assert not old.all_finished(handle, mark_failure=True)
    slurm.open()
    until(lambda: old.all_finished(handle, mark_failure=True))
    assert (slurm.read("t0/out"), [str(path.relative_to(slurm.work)) for path in slurm.work.glob("*/tag_*")]) == (
        "t0c2\n",
        ["t1/tag_failure_1"],
    )
    assert old.all_finished(handle, mark_failure=True)


@pytest.mark.cloud
def test_the_old_dispatcher_class_takes_the_old_aws_names(lab):
    with aws.configure(lab, "AWSBatch", "NoFiles"):
        old = Dispatcher({"batch": "aws", "remote_profile": {"endpoint_url": lab.batch.url}})
        resources = {"jobQueue": "main", "jobDefinition": "worker", "cpu_num": 2, "memory_size": 512}
        handle = old.submit_jobs(resources, [lab.note("one"), lab.note("two")], lab.work, ["t0"], 1, [], [], [])
        until(lambda: old.all_finished(handle, mark_failure=False))
    asked = handle.submission.resources
    assert (lab.ran(), asked.cpu_per_node, asked.memory_mib) == ({"one": 1, "two": 1}, 2, 512)


def test_the_old_run_jobs_raises_unless_failures_are_to_be_marked(lab):
    old = Dispatcher(lab.machine)
    with pytest.raises(TasksFailedError):
        old.run_jobs(*old_arguments(lab, ["false"]))
    old.run_jobs(*old_arguments(lab, ["false"]), mark_failure=True)
    assert (lab.work / "t0/tag_failure_0").exists()
    handle = old.submit_jobs(*old_arguments(lab, ["cp in out"]))
    until(lambda: old.all_finished(handle, mark_failure=False))
    assert (lab.read("t1/out"), lab.remote_runs()) == ("t1", [])


@pytest.mark.cloud
def test_bohrium_ids_hold_the_group_and_a_job_whose_tasks_succeeded_has_exit_code_0(lab, workflow):
    tasks = [lab.task("a"), lab.task("b", '[ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1')]
    code = """
submission.run_submission(check_interval=0.2, clean=False)
print(*(f"{job.job_id}={machine.get_exit_code(job)}" for job in submission.belonging_jobs))
"""
    with bohrium.serving(lab, "Bohrium") as platform:
        said = workflow(building(tasks, "Resources(1, 1, 0, '', 2)") + code).split()
        assert said == [f"{job.id}:job_group_id:{job.group}=0" for job in platform.started]


def test_polling_after_completion_starts_nothing_but_for_rerun(lab, workflow):
    code = """
def poll(**options):
    submission.run_submission(exit_on_submit=True, **options)
    while not submission.check_all_finished():
        submission.run_submission(exit_on_submit=True)
poll(); poll()
open("work/t0/in", "w").write("edited")
poll(); poll()
print(open("work/t0/out").read())
poll(rerun=True)
print(open("work/t0/out").read())
"""
    assert workflow(building(lab.tasks(2)) + code) == "t0\nedited\n"
    assert lab.ran() == {"t0": 2, "t1": 2}


def test_a_copied_machine_keeps_its_old_members_and_a_forgotten_one_is_refused(lab, workflow):
    workflow(f"""
        import copy, pytest
        assert copy.deepcopy(Machine.load_from_dict(MACHINE)).context.init_local_root
        with pytest.raises(RuntimeError, match="no machine"):
            Submission("work", task_list=[Task({lab.note("ran")!r}, "t")]).run_submission()
        lazy = {{"batch_type": "Shell", "context_type": "LazyLocal", "remote_profile": {{"hostname": ""}}}}
        Machine.arginfo().check_value(lazy, strict=True)
    """)
    assert not lab.ran()


def test_old_style_lsf_asks_for_its_gpus(lab):
    old = Dispatcher({"batch": "lsf", "work_path": str(lab.remote)})
    submission = old._submission({"numb_gpu": 2}, ["true"], lab.work, ["t"], 1, [], ([], [], "log", "err"))
    assert "ngpus_excl_p=2" in submission.plan().script
