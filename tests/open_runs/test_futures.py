"""An open run's futures behave as Python's own."""

import asyncio
import concurrent.futures as futures
import shutil
import threading

import pytest

from dispatcher import ChangeError, ConfigError, DispatcherError, Task, TasksFailedError
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume import meanwhile
from tests.pipelines.study import HOLDINGS, NO_RETRIES, WITH_COPIES, chain, gathering
from tests.support.waiting import until


def opened(lab, resources=None, tasks=(), **options):
    return lab.submission(list(tasks), {"max_jobs": 2, **(resources or {})}).open(check_interval=0.5, **options)


@HOLDINGS
def test_each_task_may_be_made_from_the_result_of_the_one_before(held):
    for _ in range(2):
        text = "0"
        with opened(held) as run:
            for step in range(3):
                held.write(f"s{step}/in", text)
                result = run.submit(held.task(f"s{step}", command="expr $(cat in) + 2 >out")).result()
                assert (result.name, result.state) == (f"s{step}", "done")
                text = held.read(f"s{step}/out")
        assert (text, held.ran()) == ("6\n", {"s0": 1, "s1": 1, "s2": 1})
    assert [task.state for task in held.record.tasks()] == ["done"] * 3
    assert (held.live_jobs(), held.remote_runs()) == ([], [])


@HOLDINGS
def test_a_task_may_depend_on_earlier_ones_that_have_not_ended(held):
    with opened(held) as run:
        for task in [*chain(held, "x", first=held.gate()), *chain(held, "y"), gathering(held)]:
            last = run.submit(task)
        held.wait_for("yb")
        assert not last.done()
        held.open()
    assert held.read("fit/all") == "b:x\nb:y\n" and set(held.ran().values()) == {1}


@HOLDINGS
def test_a_script_that_starts_again_repeats_what_an_edit_reaches(held):
    def script():
        with opened(held) as run:
            for task in [*chain(held, "x"), *chain(held, "y"), gathering(held)]:
                run.submit(task)

    script()
    held.write("x/a/in", "new\n")
    script()
    assert held.read("fit/all") == "b:new\nb:y\n"
    assert held.ran() == {"xa": 2, "xb": 2, "ya": 1, "yb": 1, "all": 2}


def test_the_same_task_twice_runs_once_and_gives_the_same_result(lab):
    with opened(lab) as run:
        twins = [run.submit(lab.task("t", lab.gate())) for _ in range(2)]
        lab.open()
        assert twins[0].result() == twins[1].result() == run.submit(lab.task("t", lab.gate())).result()
        lab.write("t/in", "edited")
        with pytest.raises(ChangeError, match="and in has changed"):
            run.submit(lab.task("t", lab.gate()))
        lab.write("t/in", "t")
    assert lab.ran() == {"t": 1}


def test_wait_and_as_completed_follow_the_order_of_ending(lab):
    with opened(lab) as run:
        slow, quick = run.submit(lab.task("slow", lab.gate())), run.submit(lab.task("quick"))
        assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED) == ({quick}, {slow})
        until(slow.running)
        assert not slow.cancel()
        lab.open()
        assert list(futures.as_completed([slow, quick])) == [quick, slow]


def test_callbacks_and_threads_may_submit_and_the_block_waits_for_what_they_bring(lab):
    def next_of(number):
        if number < 3:
            run.submit(lab.task(f"c{number}")).add_done_callback(lambda _: next_of(number + 1))

    with opened(lab) as run:
        threads = [threading.Thread(target=run.submit, args=[task]) for task in lab.tasks(6)]
        for call in [*(each.start for each in threads), *(each.join for each in threads)]:
            call()
        next_of(0)
    assert lab.ran() == dict.fromkeys(["c0", "c1", "c2", *(f"t{i}" for i in range(6))], 1)


def test_on_task_done_may_submit(lab):
    with opened(lab, on_task_done=lambda done: done.name == "first" and run.submit(lab.task("second"))) as run:
        run.submit(lab.task("first"))
    assert lab.read("second/out") == "second"


def test_under_asyncio(lab):
    async def main():
        async with opened(lab) as run:
            return await asyncio.gather(*(asyncio.wrap_future(run.submit(task)) for task in lab.tasks(3)))

    assert [result.name for result in asyncio.run(main())] == ["t0", "t1", "t2"]


def test_a_cancelled_task_does_not_run_until_it_is_submitted_again(lab):
    with opened(lab, {"max_jobs": 1}) as run:
        run.submit(lab.task("first", lab.gate()))
        lab.wait_for("first")
        unwanted, wanted_later = (run.submit(task) for task in lab.tasks(2))
        assert unwanted.cancel() and wanted_later.cancel()
        assert len(lab.state.cancelled) == 2  # A kill would not undo them.
        assert futures.wait([unwanted, wanted_later], 5).not_done == set()
        until(lambda: [task.state for task in lab.record.tasks()][1:] == ["cancelled"] * 2)
        lab.open()
        assert run.submit(lab.task("t1")).result().state == "done"
    assert lab.ran() == {"first": 1, "t1": 1}


def test_leaving_the_block_raises_only_for_failures_that_nobody_has_looked_at(lab):
    with pytest.raises(TasksFailedError) as raised, opened(lab, NO_RETRIES) as run:
        run.submit(lab.task("good")).result()
        with pytest.raises(TasksFailedError, match="seen"):
            run.submit(lab.task("seen", "exit 3")).result()
        run.submit(lab.task("overlooked", "exit 4"))
    assert [failure.name for failure in raised.value.failures] == ["overlooked"]
    with opened(lab, NO_RETRIES) as run:
        producer, consumer = map(run.submit, chain(lab, "x", first="exit 1"))
        assert isinstance(producer.exception(), TasksFailedError) and "x/a" in str(consumer.exception())


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task("true", "t", ["absent"]), "absent"),
        (Task("true", "t", cpus=99), "99 CPUs"),
        (Task("true", "t", after=["nobody"]), "nobody"),
        (Task("echo >out", "first", [], ["out"]), "out"),
        ("true", "Task"),
    ],
)
def test_a_refused_task_raises_from_submit_and_the_run_goes_on(lab, task, message):
    lab.write("t/x")
    with opened(lab) as run:
        run.submit(lab.task("first"))
        with pytest.raises(ConfigError, match=message):
            run.submit(task)
        assert run.submit(lab.task("second")).result().index == 1
    assert [task.state for task in lab.record.tasks()] == ["done", "done"]


def test_if_the_loop_dies_every_open_future_gets_the_error(lab, monkeypatch):
    with pytest.raises(ZeroDivisionError), opened(lab) as run:
        waiting = [run.submit(task) for task in lab.tasks(3, lab.gate())]
        monkeypatch.setattr(Driver, "_show", lambda self: 1 / 0)
        assert [type(each.exception(20)) for each in waiting] == [ZeroDivisionError] * 3
        with pytest.raises(ZeroDivisionError):
            run.submit(lab.task("late"))


def test_so_does_the_future_that_it_was_about_to_settle(lab, monkeypatch):
    monkeypatch.setattr(meanwhile, "edits_of", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), opened(lab) as run:
        assert type(run.submit(lab.task("t")).exception(20)) is ZeroDivisionError


def test_an_exception_leaves_the_jobs_running_and_the_next_script_adopts_them(lab):
    with pytest.raises(KeyError), opened(lab) as run:
        left = run.submit(lab.task("t", lab.gate()))
        lab.wait_for("t")
        raise KeyError
    assert "keep running" in str(left.exception(5)) and lab.live_jobs()
    with pytest.raises(DispatcherError):
        run.submit(lab.task("late"))
    with opened(lab) as run:
        run.submit(lab.task("t", lab.gate()))
        lab.open()
    assert (lab.ran(), lab.read("t/out")) == ({"t": 1}, "t")


def test_the_submissions_own_tasks_come_first_and_a_run_without_any_is_fine(lab):
    with opened(lab):
        pass
    with opened(lab, tasks=lab.tasks(2)) as run:
        assert run.submit(lab.task("t1")).result().index == 1
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_the_cancel_command_ends_every_future(lab):
    with pytest.raises(DispatcherError, match="cancel"), opened(lab) as run:
        waiting = [run.submit(task) for task in lab.tasks(3, lab.gate())]
        lab.wait_for("t0")
        lab.cli("cancel", "work")
        assert all("cancel" in str(each.exception(20)) for each in waiting)
    assert lab.live_jobs() == []


@pytest.mark.parametrize("holding", ["in-place"])
def test_in_a_shared_folder_a_task_is_not_asked_about_the_files_of_those_that_came_after_it(held):
    def script():
        with opened(held) as run:
            for name in "ab":
                command = f"{held.note(name)}; echo $(cat {name}.in common) >>{name}.state"
                run.submit(Task(command, "s", [f"{name}.in", f"{name}.state"], [f"{name}.state"])).result()

    for name in ("a.in", "a.state", "b.in", "b.state", "common"):
        held.write(f"s/{name}", "1\n")
    script()
    script()
    assert (held.ran(), held.read("s/b.state")) == ({"a": 1, "b": 1}, "1\n1 1\n")
    held.write("s/b.in", "2\n")
    with pytest.raises(ChangeError, match=r"^b\.in changed"):
        script()
    held.write("s/common", "3\n")
    with pytest.raises(ChangeError, match="common"):
        script()


@WITH_COPIES
def test_a_new_version_does_not_meet_its_old_result_where_that_was_sent_for_a_reader(held):
    def script(reader, **options):
        with opened(held, **options) as run:
            for task in chain(held, "x", second=reader):
                run.submit(task).result()

    script(":")
    script("true", clean=False)
    held.write("x/a/in", "new\n")
    script("true")
    assert held.read("x/b/out") == "b:new\n"


@pytest.mark.parametrize("holding", ["copied", "linked", "ssh"])
def test_a_remote_output_that_is_gone_is_made_again_when_a_later_task_needs_it(held):
    producer, consumer = chain(held, "x", remote_outputs=["mid"])
    with opened(held) as run:
        run.submit(producer)
    shutil.rmtree(held.remote / "kept")
    with opened(held) as run:
        run.submit(producer).result()
        run.submit(consumer).result()
    assert (held.read("x/b/out"), held.ran()) == ("b:x\n", {"xa": 2, "xb": 1})


def test_a_task_that_may_do_without_a_producer_comes_after_that_one_has_failed(lab):
    with opened(lab, NO_RETRIES) as run:
        for name, command in (("p1", "echo 1 >out"), ("p2", "exit 1")):
            run.submit(Task(command, name, [], ["out"])).exception()
        run.submit(Task("cat ../p*/out >all", "g", ["../p*/out"], ["all"], allow_missing=True)).result()
    assert lab.read("g/all") == "1\n"


def test_only_the_script_can_say_that_all_has_succeeded(lab):
    submission = lab.submission([], success_file="OK")
    with pytest.raises(ZeroDivisionError), submission.open(check_interval=0.5) as run:
        run.submit(lab.task("a"))
        raise ZeroDivisionError
    lab.cli("resume", "work")
    assert (lab.read("a/out"), (lab.work / "OK").exists()) == ("a", False)
    with submission.open(check_interval=0.5) as run:
        run.submit(lab.task("a"))
    assert (lab.work / "OK").exists()


@pytest.mark.parametrize("holding", ["copied"])
def test_a_script_that_starts_again_names_each_task_that_it_repeats_and_the_reason(held, caplog):
    tasks = [held.task("ended"), held.task("running", held.gate())]
    with pytest.raises(KeyError), opened(held) as run:
        run.submit(tasks[0]).result()
        run.submit(tasks[1])
        held.wait_for("running")
        raise KeyError
    for name in ("ended", "running"):
        held.write(f"{name}/in", "new")
    with opened(held) as run:
        for task in tasks:
            run.submit(task)
        held.open()
    assert "1 finished task runs again: in changed (ended)" in caplog.text
    assert "starting 1 unfinished task anew: in changed (running)" in caplog.text


@pytest.mark.parametrize("holding", ["copied"])
def test_a_closed_run_names_them_too(held, caplog):
    tasks = [held.task(name, held.gate()) for name in "abc"]
    held.run(tasks, {"max_jobs": 3}, exit_on_submit=True)
    for name in "ab":
        held.wait_for(name)
        held.write(f"{name}/in", "new")
    held.run(tasks, {"max_jobs": 3}, exit_on_submit=True)
    assert "starting 2 unfinished tasks anew: in changed (a, b)" in caplog.text
    held.open()
    held.run(tasks, {"max_jobs": 3})
    assert [held.read(f"{name}/out") for name in "abc"] == ["new", "new", "c"]
