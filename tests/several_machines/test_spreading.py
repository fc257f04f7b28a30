"""One study over several machines."""

import contextlib
import json
import subprocess

import pytest

from dispatcher import ConfigError, Machine, Resources, Submission, Task, TasksFailedError
from tests.pipelines.study import chain, gathering, ran_since
from tests.several_machines import sites
from tests.several_machines.sites import HELD, desk, leaves_nothing, on_both, once, remote, where
from tests.support import services
from tests.support.relay import Relay
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(150)


@pytest.fixture
def relay():
    with contextlib.closing(Relay(services.ssh_profile()["port"])) as made:
        yield made


def cut(relay):
    relay.refusing = True
    relay.cut()


def queued(lab):
    ids = [job.id for job in lab.state.jobs.values() if job.id and "@" not in job.id]
    assert ids
    return set(ids) & set(
        subprocess.run(["squeue", "-h", "--array", "-o%i"], capture_output=True, text=True).stdout.split()
    )


def test_both_machines_work_and_every_view_says_where(lab):
    tasks, machines = lab.tasks(8, on_both(lab)), [desk(lab), remote(lab)]
    file = sites.file(lab, tasks, machines)
    assert "8 to run" in lab.cli("plan", file).stdout
    lab.cli("run", file, "--check-interval", 0.5)
    assert lab.ran() == once(tasks) and [lab.read(f"t{i}/out") for i in range(8)] == list(once(tasks))
    places = where(lab)
    assert set(places.values()) == {"desk", "cluster"} and leaves_nothing(lab)
    assert {
        each["name"]: each["machine"] for each in json.loads(lab.cli("plan", file, "--json").stdout)["tasks"]
    } == places
    (usage,) = json.loads(lab.cli("usage", "work", "--json").stdout)["runs"]
    assert {name: each["tasks"] for name, each in usage["machines"].items()} == {
        name: list(places.values()).count(name) for name in ("desk", "cluster")
    }
    assert "on cluster" in lab.cli("status", "work").stdout and "on desk" in lab.cli("usage", "work").stdout
    assert places["t0"] in lab.cli("why", "work/t0/out").stdout
    lab.cli("report", "work", "-o", "report.html")
    assert '"cluster"' in (lab.root / "report.html").read_text()


def test_a_workstation_does_all_through_kills_while_the_clusters_jobs_never_start(lab):
    tasks = lab.tasks(24, "sleep 0.3")
    file = sites.file(lab, tasks, [remote(lab, **HELD), desk(lab)])
    for count in (3, 10, 18):
        driver = lab.drive(file)
        until(lambda count=count: lab.ran().total() >= count)
        driver.kill()
        driver.wait()
    lab.cli("run", file, "--check-interval", 0.5)
    assert lab.ran() == once(tasks) and set(where(lab).values()) == {"desk"}
    until(lambda: not queued(lab))
    assert leaves_nothing(lab)


def test_with_a_link_cut_the_others_do_all_that_the_site_cannot_have_begun(lab, relay):
    tasks = lab.tasks(16, f"{on_both(lab)}; [ $SITE = desk ] || {{ {lab.gate()}; }}; {lab.gate('cut')}")
    driver = lab.drive(sites.file(lab, tasks, [remote(lab, port=relay.port), desk(lab)]))
    until(lambda: (lab.shared / "at-cluster").exists())
    cut(relay)
    lab.open("cut")
    until(lambda: len(list(lab.work.glob("*/out"))) >= 10)
    lab.open()
    assert driver.poll() is None and len(list(lab.work.glob("*/out"))) < 16
    relay.refusing = False
    assert driver.wait() == 0, driver.stdout.read()
    assert lab.ran() == once(tasks) and "cluster" in driver.stdout.read()


def test_a_machine_that_is_away_at_the_start_joins_when_it_is_back(lab, relay):
    cut(relay)
    tasks = lab.tasks(8, on_both(lab))
    driver = lab.drive(sites.file(lab, tasks, [remote(lab, port=relay.port), desk(lab)]))
    until(lambda: lab.ran().total() == 2)
    relay.refusing = False
    assert driver.wait() == 0, driver.stdout.read()
    assert lab.ran() == once(tasks) and set(where(lab).values()) == {"desk", "cluster"}


def test_a_machine_that_stays_away_and_holds_nothing_does_not_hold_up_the_end(lab, relay):
    cut(relay)
    done = lab.cli("run", sites.file(lab, tasks := lab.tasks(4), [remote(lab, port=relay.port), desk(lab)]))
    assert lab.ran() == once(tasks) and "cluster" in done.stderr


def test_cancel_and_clean_reach_all_and_name_the_one_that_is_away(lab, relay):
    file = sites.file(lab, lab.tasks(4, f"{on_both(lab)}; {lab.gate()}"), [remote(lab, port=relay.port), desk(lab)])
    lab.cli("run", file, "--exit-on-submit")
    until(lambda: len(list(lab.shared.glob("at-*"))) == 2)
    cut(relay)
    assert "cluster" in lab.cli("cancel", "work", status=3).stderr
    assert {job["machine"] for job in sites.status(lab)["jobs"] if job["name"] in lab.state.live} == {"cluster"}
    relay.refusing = False
    lab.cli("cancel", "work")
    until(lambda: not queued(lab))  # Slurm lists a job for a moment after its script has ended.
    cut(relay)
    assert "cluster" in lab.cli("clean", "work", status=3).stderr
    assert not list(lab.remote.glob("desk/d*"))
    relay.refusing = False
    lab.cli("clean", "work")
    assert leaves_nothing(lab)


def test_adding_or_dropping_a_machine_repeats_nothing(lab):
    one, two, tasks = desk(lab, "one"), desk(lab, "two"), lab.tasks(12)
    lab.run(tasks[:2])
    for count, machines in ((4, [one]), (8, [two, one]), (10, [two])):
        sites.run(lab, tasks[:count], machines)
    lab.run(tasks)
    assert lab.ran() == once(tasks) and leaves_nothing(lab)


def test_a_dropped_machine_finishes_what_it_has_begun_and_gives_up_the_rest(lab):
    one, two = desk(lab, "one", max_jobs=1), desk(lab, "two", max_jobs=1)
    tasks = lab.tasks(8, f"{on_both(lab)}; {lab.gate('$SITE')}")
    sites.run(lab, tasks, [one, two], exit_on_submit=True)
    until(lambda: lab.ran().total() == 2)
    driver = lab.drive(sites.file(lab, tasks, [two]))
    lab.open("two")
    until(lambda: lab.ran().total() == 8)
    lab.open("one")
    assert driver.wait() == 0, driver.stdout.read()
    assert lab.ran() == once(tasks) and list(where(lab).values()).count("one") == 1 and leaves_nothing(lab)


def test_an_edit_of_one_machines_environment_repeats_what_ran_there(lab):
    tasks = lab.tasks(4, on_both(lab))
    sites.run(lab, tasks, [desk(lab, "one"), desk(lab, "two")])
    there = [name for name, machine in where(lab).items() if machine == "two"]
    edited = [desk(lab, "one"), desk(lab, "two", envs={"SITE": "two", "T": "500"})]
    ran_since(lab)
    sites.run(lab, tasks, edited)
    assert ran_since(lab) == there


def test_a_task_goes_only_where_it_fits(lab):
    machines = [desk(lab, "small", cpu_per_node=1), desk(lab, "large", cpu_per_node=4)]
    tasks = [Task("echo $SITE >out", f"t{i}", [], ["out"], cpus=3) for i in range(4)]
    sites.run(lab, tasks, machines)
    assert {lab.read(f"t{i}/out") for i in range(4)} == {"large\n"}
    with pytest.raises(ConfigError, match=r"(?s)huge.*small.*large"):
        sites.run(lab, [*tasks, Task("true", "huge", cpus=5)], machines)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each["machine"].update(context_type="LazyLocal"), "your own files"),
        (lambda each: each["machine"].update(batch_type="Slrum"), "Slurm"),
        (lambda each: each["resources"].update(max_jobs="many"), "max_jobs"),
        (lambda each: each.update(name="desk"), "two machines"),
        (lambda each: each["machine"]["remote_profile"].update(username="nobody-at-all"), "Permission denied"),
    ],
)
def test_a_misconfigured_machine_is_refused_before_anything_runs(lab, change, message):
    change(bad := remote(lab))
    done = subprocess.run(lab.command("run", sites.file(lab, lab.tasks(2), [desk(lab), bad])), capture_output=True)
    assert done.returncode and message in done.stderr.decode() and not lab.ran()


def test_a_pipeline_crosses_sites_and_an_edit_repeats_only_its_chain(lab):
    machines = [desk(lab, max_jobs=1), remote(lab, max_jobs=1)]
    tasks = [*(task for name in "wxyz" for task in chain(lab, name, on_both(lab))), gathering(lab)]
    sites.run(lab, tasks, machines)
    assert lab.read("fit/all") == "b:w\nb:x\nb:y\nb:z\n" and len(ran_since(lab)) == 9
    lab.write("x/a/in", "new\n")
    sites.run(lab, tasks, machines)
    assert (lab.read("fit/all"), ran_since(lab)) == ("b:w\nb:new\nb:y\nb:z\n", ["all", "xa", "xb"])


def test_a_consumer_goes_to_its_large_remote_input_and_others_cross_by_way_of_the_work_dir(lab):
    def study(name):
        yield Task(f"{on_both(lab)}; yes $SITE | head -500000 >traj", f"{name}/md", remote_outputs=["traj"])
        yield Task("echo $SITE $(head -1 ../md/traj) >out", f"{name}/use", ["../md/traj"], ["out"])

    machines = [desk(lab, "one", max_jobs=1), desk(lab, "two", max_jobs=1)]
    tasks = [*study("x"), *study("y")]
    sites.run(lab, tasks, machines)
    assert {lab.read("x/use/out"), lab.read("y/use/out")} == {"one one\n", "two two\n"}
    assert not list(lab.work.glob("*/md/traj"))
    sites.run(lab, [*tasks, Task("cat ../*/md/traj | sort -u >out", "all", ["../*/md/traj"], ["out"])], machines)
    assert lab.read("all/out") == "one\ntwo\n"


def test_in_python_an_open_run_uses_pairs_of_machine_and_resources(lab):
    pairs = [
        (Machine.load_from_dict(each["machine"]), Resources.load_from_dict(each["resources"]))
        for each in (desk(lab, "one"), desk(lab, "two"))
    ]
    with Submission(lab.work, machines=pairs).open(check_interval=0.5) as run:
        futures = [run.submit(task) for task in lab.tasks(6, on_both(lab))]
    assert {each.result().machine for each in futures} == {"Shell", "Shell#2"} and leaves_nothing(lab)


def test_the_flag_may_be_repeated_and_check_checks_each(lab):
    for name in ("one", "two"):
        (lab.root / f"{name}.json").write_text(json.dumps({k: v for k, v in desk(lab, name).items() if k != "name"}))
    lab.cli("run", lab.file(lab.tasks(4, on_both(lab))), "--machine", "one.json", "--machine", "two.json")
    assert set(where(lab).values()) == {"one", "two"}
    broken = desk(lab, "broken", source_list=["/absent.sh"])
    checked = lab.cli("check", sites.file(lab, [], [broken, desk(lab, "one")]), status=3).stdout
    assert "absent.sh" in checked.partition("one:")[0] and "absent.sh" not in checked.partition("one:")[2]


def test_the_idle_job_of_a_dropped_machine_does_not_linger(lab):
    one, two = desk(lab, "one", max_jobs=1, linger="1h"), desk(lab, "two", max_jobs=1, linger="1h")
    tasks = lab.tasks(2, lab.gate())
    driver = lab.drive(sites.file(lab, tasks, [one, two]))
    lab.wait_for("t0", "t1")
    driver.kill()
    driver.wait()
    driver = lab.drive(sites.file(lab, tasks, [two]))
    until(lambda: any(job.is_draining for job in lab.state.live.values()))
    lab.open()
    assert driver.wait(60) == 0 and lab.ran() == once(tasks) and leaves_nothing(lab)


def test_a_remote_output_on_a_machine_that_is_given_up_is_made_again(lab, relay):
    producer, consumer = chain(lab, "x", remote_outputs=["mid"])
    sites.run(lab, [producer], [remote(lab, "far", "Shell", relay.port)])
    cut(relay)
    sites.run(lab, [producer, consumer], [desk(lab)], on_change="rerun")
    assert (lab.read("x/b/out"), lab.ran()) == ("b:x\n", {"xa": 2, "xb": 1})


def test_a_task_with_finished_steps_leaves_a_machine_that_it_no_longer_fits(lab):
    tasks = [Task(["echo 1 >mid", f"test -e {lab.shared}/ok", "echo $SITE $(cat mid) >out"], "a", [], ["out"], cpus=2)]
    with pytest.raises(TasksFailedError):
        sites.run(lab, tasks, [desk(lab, "one", cpu_per_node=2), desk(lab, "two", cpu_per_node=1)])
    (lab.shared / "ok").touch()
    sites.run(lab, tasks, [desk(lab, "one", cpu_per_node=1), desk(lab, "two", cpu_per_node=2)])
    assert lab.read("a/out") == "two 1\n"
