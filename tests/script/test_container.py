"""`resources.container`, on the real Apptainer."""

import os
import shutil
from pathlib import Path

import pytest

from dispatcher import ChangeError, ConfigError, Machine, Resources, Submission, Task, TasksFailedError
from tests.support import services


@pytest.fixture
def images(monkeypatch):
    folder = Path(services.programs_of(services.SERVICES / "apptainer"))
    monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
    return folder


@pytest.fixture
def boxed(lab, images):
    lab.machine["retry_count"] = 0
    lab.resources["container"] = {"image": str(images / "bash.sif"), "options": f"--contain --bind {lab.shared}"}
    return lab


def spy_on_apptainer(lab, images, monkeypatch, pull=":"):
    """Notes each call in shared/calls. No registry is within reach, so `pull` copies an image."""
    (lab.root / "bin").mkdir()
    (lab.root / "bin/apptainer").write_text(
        f'#!/bin/bash\necho "$*" >>{lab.shared}/calls\n'
        f'if [[ $2 == pull ]]; then {pull}; exec cp {images}/${{image:-bash}}.sif "$3"; fi\n'
        f'exec {images}/bin/apptainer "$@"\n'
    )
    (lab.root / "bin/apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.root / 'bin'}:{os.environ['PATH']}")
    return lambda: (lab.shared / "calls").read_text()


@pytest.mark.parametrize("root", ["plain", 'a b,c:"d"'])
def test_tasks_run_inside_with_their_files_and_the_set_up_outside(boxed, root):
    boxed.write("model", "common ")
    task = boxed.task("t", command="[[ -e in ]] && cat ../model in /etc/image >out")
    resources = {"prepend_script": [f"[ -e /etc/image ] || {boxed.note('outside')}"]}
    boxed.run([task], resources, {"remote_root": str(boxed.remote / root)}, {"forward_common_files": ["model"]})
    assert (boxed.read("t/out"), boxed.ran()) == ("common tbash\n", {"t": 1, "outside": 1})


def test_an_image_without_bash_that_travels_as_a_common_file(lab, images):
    lab.write("sh.sif", (images / "sh.sif").read_bytes())
    task = Task(["cat /etc/image >a", "cat a >out"], "t", backward_files=["out"])
    lab.run([task], {"container": Path("sh.sif")}, submission={"forward_common_files": ["sh.sif"]})
    assert lab.read("t/out") == "sh\n"


def test_linked_inputs_can_be_read(boxed):
    boxed.run(boxed.tasks(1), machine={"remote_profile": {"symlink": True}})
    assert boxed.read("t0/out") == "t0"


def test_envs_arrive_as_they_are_and_on_no_command_line(boxed, images, monkeypatch):
    calls = spy_on_apptainer(boxed, images, monkeypatch)
    odd = "s3cret 'a' \"b\" `c` & \\ \n é"
    monkeypatch.setenv("OF_THE_NODE", "/first")
    envs = {"ODD": odd, "OF_THE_IMAGE": "mine", "PATH": "$OF_THE_NODE:$PATH", "LD_LIBRARY_PATH": "/mine"}
    command = 'printf "%s|" "$ODD" $OF_THE_IMAGE $DISPATCHER_TASK_INDEX $DISPATCHER_CPUS $LD_LIBRARY_PATH "$PATH" >out'
    container = {"image": images / "bash.sif", "options": ["--cleanenv"]}
    boxed.run([Task(command, "t", backward_files=["out"], cpus=1)], {"envs": envs, "container": container})
    *values, path, _ = boxed.read("t/out").split("|")
    assert values == [odd, "mine", "0", "1", "/mine:/.singularity.d/libs"]
    assert path.startswith("/first:") and str(images) not in path
    assert "s3cret" not in calls()


def test_a_path_for_the_image_does_not_hide_apptainer(boxed):
    boxed.run([boxed.task("t", command="echo $PATH >out")], {"envs": {"PATH": "/bin"}})
    assert boxed.read("t/out") == "/bin\n"


@pytest.mark.parametrize(("image", "words"), [("ubuntu:22.04", "write docker://ubuntu:22.04"), ("$UNSET", "no value")])
def test_a_slip_in_the_images_name_is_explained(boxed, image, words):
    with pytest.raises(TasksFailedError, match=words):
        boxed.run(boxed.tasks(1), {"container": image})


@pytest.mark.parametrize("gpus", [0, 2])
def test_gpus_are_passed_if_the_job_has_them(boxed, images, monkeypatch, gpus):
    calls = spy_on_apptainer(boxed, images, monkeypatch)
    task = boxed.task("t", command="echo $CUDA_VISIBLE_DEVICES >out")
    boxed.run([task], {"gpu_per_node": gpus, "strategy": {"if_cuda_multi_devices": bool(gpus)}})
    assert ("--nv" in calls(), boxed.read("t/out").strip().isdigit()) == (bool(gpus), bool(gpus))


def test_a_failure_has_its_code_and_its_words(boxed):
    with pytest.raises(TasksFailedError) as caught:
        boxed.run([Task("echo broken >&2; exit 7", "t")])
    assert (caught.value.failures[0].exit_code, caught.value.failures[0].stderr.strip()) == (7, "broken")


@pytest.mark.parametrize(
    ("signal", "resources", "cause"),
    [("TERM", {"task_timeout": 8}, "task timeout"), ("USR1", {"walltime": "25s", "warn_before": 17}, "time limit")],
)
def test_signals_reach_the_task_which_can_still_use_its_image(boxed, signal, resources, cause):
    save = f"trap 'sleep 0.5; cat /etc/image >>{boxed.ledger}; exit 0' {signal}; while :; do sleep 0.1; done"
    with pytest.raises(TasksFailedError) as caught:
        boxed.run([Task(save, "t")], resources)
    assert (caught.value.failures[0].cause, boxed.ran()) == (cause, {"bash": 1})


def test_a_warning_spares_the_program_that_mounts_the_image(boxed, images, monkeypatch):
    """Apptainer kept it in the task's process group until 1.4.5."""
    spy_on_apptainer(boxed, images, monkeypatch)
    helper = shutil.copy("/bin/bash", boxed.root / "squashfuse_ll")
    mount = f"{helper} -c 'while kill -0 $PPID && echo >>{boxed.shared}/mounted; do read -t 0.1 <> <(:); done' &\nexec "
    (boxed.root / "bin/apptainer").write_text(
        (boxed.root / "bin/apptainer").read_text().replace("\nexec ", f"\n{mount}")
    )
    use_it = f"rm {boxed.shared}/mounted; sleep 1; [ -e {boxed.shared}/mounted ] && {boxed.note('saved')}"
    with pytest.raises(TasksFailedError):
        boxed.run([Task(f"trap '{use_it}; exit' USR1; {boxed.gate()}", "t")], {"walltime": "25s", "warn_before": 17})
    assert boxed.ran() == {"saved": 1}


@pytest.mark.parametrize("options", ["--contain", "--contain --pid"])
def test_a_warning_arrives_once_although_apptainer_passes_signals_on(boxed, options):
    """Two that come together would count as one, so the task holds up its parent until it has had the first."""
    boxed.resources["container"]["options"] = f"{options} --bind {boxed.shared}"
    heed = f"trap '{boxed.note('warned')}; kill -CONT $PPID; end=$((SECONDS + 3))' USR1; kill -STOP $PPID"
    task = Task(f"{heed}; until ((end && SECONDS >= end)); do sleep 0.1 || :; done", "t")
    with pytest.raises(TasksFailedError):
        boxed.run([task], {"walltime": "60s", "warn_before": 52})
    assert boxed.ran() == {"warned": 1}


def test_a_uri_is_pulled_once_for_all_jobs(boxed, images, monkeypatch):
    calls = spy_on_apptainer(boxed, images, monkeypatch, pull="sleep 1")
    boxed.run([Task("cat /etc/image >out", f"t{i}", [], ["out"]) for i in range(4)], {"container": "docker://a/b:1"})
    assert (calls().count(" pull "), boxed.read("t3/out")) == (1, "bash\n")


@pytest.mark.parametrize("fault", ["exit 1", "kill -KILL $PPID; exit"])
def test_another_job_pulls_if_the_first_one_cannot(boxed, images, monkeypatch, fault):
    calls = spy_on_apptainer(boxed, images, monkeypatch, pull=f"mkdir {boxed.shared}/once && {{ sleep 1; {fault}; }}")
    tasks = [Task("cat /etc/image >out", f"t{i}", [], ["out"]) for i in range(3)]
    boxed.run(tasks, {"container": "docker://a/b:1"}, {"retry_count": 1, "filesystem_grace": 1})
    assert calls().count(" pull ") == 2


@pytest.mark.parametrize(("tag", "options"), [("1", {"rerun": True}), ("2", {"on_change": "rerun"})])
def test_a_uri_is_pulled_again_for_a_rerun_or_if_it_expands_to_another(boxed, images, monkeypatch, tag, options):
    spy_on_apptainer(boxed, images, monkeypatch, pull=f"mkdir {boxed.shared}/once || image=sh")
    tasks = [Task("cat /etc/image >out", "t", backward_files=["out"])]
    boxed.run(tasks, {"container": "docker://a/b:$TAG", "envs": {"TAG": "1"}}, clean=False)
    boxed.run(tasks, {"container": "docker://a/b:$TAG", "envs": {"TAG": tag}}, **options)
    assert boxed.read("t/out") == "sh\n"


def test_another_image_is_another_environment(boxed, images):
    tasks = [Task("cat /etc/image >out", "t", backward_files=["out"]), Task("false", "bad")]
    with pytest.raises(TasksFailedError):
        boxed.run(tasks)
    with pytest.raises(ChangeError):
        boxed.run(tasks, {"container": str(images / "sh.sif")})
    with pytest.raises(TasksFailedError):
        boxed.run(tasks, {"container": str(images / "sh.sif")}, on_change="rerun")
    assert boxed.read("t/out") == "sh\n"


@pytest.mark.parametrize(("image", "words"), [("bash.sif", "came home"), ("absent.sif", "absent.sif does not exist")])
def test_check_tries_the_image(lab, images, image, words):
    last = lab.load_machine().check(Resources(container=images / image))[-1]
    assert (last.name, last.passed) == ("container", image == "bash.sif")
    assert words in last.detail


def test_check_does_not_blame_an_image_that_only_a_run_brings(lab):
    last = lab.load_machine().check(Resources(container="common.sif"))[-1]
    assert (last.name, last.passed, last.detail.splitlines()[0]) == ("container", True, "not tried")


@pytest.mark.parametrize("given", [{"options": "--nv"}, {"image": " "}, ["a.sif"], "a\nb"])
def test_a_bad_value_is_refused(given):
    with pytest.raises(ConfigError, match="container"):
        Resources(container=given)


def test_a_service_with_images_of_its_own_refuses_it(tmp_path):
    machine = Machine("DistributedShell", "HDFSContext", remote_root="hdfs://nowhere/runs")
    with pytest.raises(ConfigError, match="cannot start one"):
        Submission(tmp_path, machine, Resources(container="a.sif"), task_list=[Task("true", "t")]).run_submission()
