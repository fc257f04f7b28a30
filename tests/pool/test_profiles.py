"""Tasks with resources of their own."""

import datetime
import subprocess

import pytest

from dispatcher import ChangeError, ConfigError, Resources, Submission, Task
from tests.machines.test_slurm import wrap


def showing(lab, name, text, **needs):
    return Task(f'{lab.note(name)}; echo "{text}" >out', name, [], ["out"], **needs)


def test_mappings_are_merged_and_other_values_replaced(lab):
    text = "$A $B $DPDISPATCHER_CPU_PER_NODE $SET_UP"
    own = {"envs": {"B": "own"}, "cpu_per_node": 2, "prepend_script": ["SET_UP=own"]}
    base = {"group_size": 0, "envs": {"A": "a", "B": "b"}, "prepend_script": ["SET_UP=base"]}
    lab.run([showing(lab, "x", text), *(showing(lab, name, text, resources=dict(own)) for name in "yz")], base)
    assert [lab.read(f"{name}/out") for name in "xyz"] == ["a b 1 base\n", "a own 2 own\n", "a own 2 own\n"]
    assert (len(lab.state.jobs), list(lab.state.settings.profiles.values())) == (2, [own])


def test_none_of_it_is_in_the_hash(lab):
    lab.run([showing(lab, "t", "x")])
    lab.run([showing(lab, "t", "x", expected_time=5, cpus=2, resources={"cpu_per_node": 2, "walltime": "1h"})])
    assert lab.ran() == {"t": 1}


def test_a_changed_environment_of_one_task_is_a_question_about_that_task(lab):
    def tasks(value):
        return [lab.task("other", lab.gate()), showing(lab, "t", "$A", resources={"envs": {"A": value}})]

    lab.run(tasks("1"), exit_on_submit=True)
    lab.wait_for("t", "other")
    with pytest.raises(ChangeError, match=r"the environment changed, for 1 task \(t\)"):
        lab.run(tasks("2"))
    lab.open()
    lab.run(tasks("2"), on_change="rerun")
    assert (lab.read("t/out"), lab.ran()) == ("2\n", {"t": 2, "other": 1})


def test_resume_knows_each_tasks_resources(lab):
    tasks = [
        lab.task("first", lab.gate()),
        showing(lab, "t", "$A $DISPATCHER_CPUS", cpus=1, resources={"envs": {"A": 7}}),
    ]
    lab.run(tasks, {"max_jobs": 1}, exit_on_submit=True)
    lab.open()
    lab.record.resume(check_interval=0.5)
    assert lab.read("t/out") == "7 1\n"


def test_slurm_gets_each_profiles_request(slurm):
    text = "$SLURM_CPUS_ON_NODE ${CUDA_VISIBLE_DEVICES-none}"
    gpu = {"cpu_per_node": 2, "gpu_per_node": 1}
    slurm.run([showing(slurm, "cpu", "$SLURM_CPUS_ON_NODE"), showing(slurm, "gpu", text, resources=gpu, gpus=1)])
    cpus, devices = slurm.read("gpu/out").split()
    assert (slurm.read("cpu/out"), cpus, devices.isdigit()) == ("1\n", "2", True)


@pytest.mark.parametrize("pool", [False, True])
def test_a_kind_that_stays_queued_blocks_no_other(slurm, pool):
    held = [showing(slurm, f"h{i}", "", resources={"custom_flags": ["#SBATCH --hold"]}) for i in range(6)]
    driver = slurm.drive(slurm.file([*held, *slurm.tasks(5)], {"max_jobs": 4, "pool": pool}))
    slurm.wait_for(*(f"t{i}" for i in range(5)))
    while driver.poll() is None:
        for job in slurm.state.live.values():
            subprocess.run(["scontrol", "release", job.id or "0"], capture_output=True)
    assert (driver.returncode, set(slurm.ran().values()), len(slurm.ran())) == (0, {1}, 11)


def test_a_kind_whose_queue_is_full_blocks_no_other(slurm):
    full = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    wrap(slurm, submit=f'if grep -q FULL "${{@: -1}}" && [ ! -e {slurm.shared}/go ]; then {full}; fi; sbatch "$@"')
    refused = [showing(slurm, f"r{i}", "", resources={"envs": {"FULL": 1}}) for i in range(2)]
    slurm.run([*refused, slurm.task("opens", f"touch {slurm.shared}/go")], {"pool": True})
    assert slurm.ran() == {"r0": 1, "r1": 1, "opens": 1}


def test_a_profile_with_its_own_max_jobs_is_counted_apart(lab):
    own = [Task(f"{lab.note(f'o{i}')}; {lab.gate()}", f"o{i}", resources={"max_jobs": 2}) for i in range(4)]
    lab.run([*own, *lab.tasks(3, lab.gate())], {"max_jobs": 1}, exit_on_submit=True)
    assert sorted(lab.state.task_at(job, 0).spec.folder for job in lab.state.live.values()) == ["o0", "o1", "t0"]


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        (Resources(), "must be a mapping of the keys that differ"),
        ({"walltime": 5}, r"task 0 \(t\): resources.walltime: 5 may be seconds"),
        ({"cpus": 2}, "is a key of the task itself"),
        ({"envs": ["A"]}, "resources.envs: expected a mapping"),
        ({"strategy": {"allow_failure": True}}, "holds for a whole run"),
        ({"memory": object()}, "resources.memory: expected text"),
    ],
)
def test_bad_resources_name_their_task(lab, resources, words):
    with pytest.raises(ConfigError, match=words):
        lab.run([Task("true", "t", resources=resources)])


def test_a_misspelt_key_is_warned_of(lab, caplog):
    lab.submission([Task("true", "t", resources={"waltime": "1h"})]).plan()
    assert "did you mean 'walltime'" in caplog.text


def test_map_fills_them_in():
    own = {"memory": "{n}G", "prepend_script": ["awk '{print}' {text}"], "envs": {"A": "${HOME}/{text}"}}
    (task,) = Task.map("true", [{"n": 4, "text": "a b"}], expected_time="{n}m", cpus="{n}", resources=own)
    assert (task.expected_time, task.cpus) == ("4m", 4)
    assert task.resources == {"memory": "4G", "prepend_script": ["awk '{print}' 'a b'"], "envs": {"A": "${HOME}/a b"}}


def test_they_survive_a_file(lab):
    task = Task("true", "t", expected_time=datetime.timedelta(hours=1), cpus=1, gpus=0, resources={"memory": "1G"})
    (loaded,) = Submission.submission_from_json(lab.file([task])).belonging_tasks
    assert (loaded.expected_time, loaded.cpus, loaded.gpus, loaded.resources) == (3600, 1, 0, {"memory": "1G"})
    assert "cpus" not in Task("true", "t").serialize()


def test_group_size_may_be_left_out_of_a_file():
    resources = Resources.load_from_dict({"para_deg": 2})
    assert Resources.deserialize(resources.serialize()).fills_a_job
    resources.group_size = 5
    assert (resources.fills_a_job, resources.serialize()["group_size"]) == (False, 5)
