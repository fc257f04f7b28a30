"""What the user does. Each step is a change and then a move, and every question is answered with `rerun`."""

import contextlib
import itertools
import os
import shutil
import signal
import time
from dataclasses import replace

from tests.campaign.by_hand.oracle import Oracle
from tests.campaign.by_hand.tasks import BODIES, Task
from tests.campaign.oracle import ViolationError
from tests.campaign.project import wait_for

TRIES = 5
TIMEOUT = 60
PAUSE = 0.01

# The numbers are weights.
CHANGES = {
    "edit_input": 3,
    "edit_script": 3,
    "edit_helper": 2,
    "edit_envs": 3,
    "edit_variable": 1,
    "edit_command": 2,
    "delete_result": 1,
    "do_no_harm": 4,
    "make_one_fail": 4,
    "change_machine": 2,
    "delete_record": 1,
    "purge": 1,
    "cancel": 2,
    "clean": 2,
    "kill_a_job": 2,
    "let_jobs_end": 1,
}
MOVES = {"finish": 3, "start": 2, "start_and_kill": 3, "start_and_cancel": 2, "kill_at_random": 1, "carry_on": 2}


class User:
    changes = CHANGES

    def __init__(self, world, chance, holding, pool, is_a_graph=False):
        self._world, self._chance, self._holding, self._pool = world, chance, holding, pool
        self._oracle, self._numbers, self.diary = Oracle(world), itertools.count(1), []
        self._driver = self.status = None
        self.output, self._machine, self._group_size = "", 0, chance.randint(1, 3)
        self._temperature, self._variable = "T0", "U0"
        self._state_is_an_output = holding in ("place", "linked") or chance.random() < 0.3
        self._stays_with_copies = not self._state_is_an_output
        world.helper.write_text("echo h0\n")
        self._is_a_graph, self._tasks, self._linger = is_a_graph, [], float(pool)
        for number in range(chance.randint(3, 6) if is_a_graph else chance.randint(2, 3)):
            self._tasks.append(self._new_task(f"t{number}"))
        self._oracle.may_ask = False

    def play(self, steps):
        names = [self._chance.choice(["start", "start_and_kill", "start_and_cancel", "finish"])]
        for table in itertools.islice(itertools.cycle((self.changes, MOVES)), 2 * steps):
            names += self._chance.choices(list(table), list(table.values()))
        try:
            for name in [*names, "finish", "finish"]:
                self.diary.append(name)
                getattr(self, name)()
        finally:
            self._kill()

    # Changes

    def edit_input(self):
        task = self._pick()
        self._oracle.excuse([task])
        self._write(task.path("in"), f"in{next(self._numbers)}\n")

    def edit_script(self):
        task = self._pick()
        self._oracle.excuse([task])
        self._write(task.path("sh"), task.script(self._world.library, f"s{next(self._numbers)}"))

    def edit_helper(self):
        """It lies outside the work dir, where the driver sees it only if jobs run on its own disks."""
        if self._holding != "store":
            self._oracle.excuse(self._tasks)
            self._world.write(self._world.helper, f"echo h{next(self._numbers)}\n")

    def edit_envs(self):
        self._kill()
        self._oracle.excuse(self._tasks)
        self._temperature = f"T{next(self._numbers)}"

    def edit_variable(self):
        if self._holding != "store":
            self._kill()
            self._oracle.excuse(self._tasks)
            self._variable = f"U{next(self._numbers)}"

    def edit_command(self):
        """To a finished task that has rewritten its input, a new command is a later stage."""
        self._kill()
        task = self._pick()
        if task.sort == "rewrites" or (task.folder != task.name and task.sort == "has_steps"):
            return
        self._oracle.excuse([task])
        self._tasks[self._tasks.index(task)] = replace(task, version=next(self._numbers))

    def delete_result(self):
        self.finish()
        task = self._pick()
        self._oracle.excuse([task])
        self._oracle.precious.pop(self._world.read(task.path("out")))
        (self._world.work / task.path("out")).unlink()

    def do_no_harm(self):
        """None of this is a reason to run or to ask."""
        self.finish()
        task = self._pick()
        os.utime(self._world.work / task.path("sh"))
        os.utime(self._world.helper)
        self._world.write(f"{task.folder}/__pycache__/a.pyc", f"cache{next(self._numbers)}")
        if not task.everything:
            self._note(f"{task.folder}/plot{next(self._numbers)}.png", f"plot {next(self._numbers)}.")
        if not (result := self._world.read(task.path("out"))).endswith("checked\n"):
            if consumers := [each for each in self._tasks if each.name in self._oracle.consumers[task.name]]:
                self._oracle.excuse(consumers)  # To them, it is a change.
            self._note(task.path("out"), f"{result}checked\n")

    def make_one_fail(self):
        (self._world.root / "failures" / self._pick().name).touch()

    def change_machine(self):
        self._kill()
        self._oracle.excuse(self._tasks)
        self._machine += 1
        self._oracle.may_lack_remote_outputs = True
        if self._holding != "store" and not self._stays_with_copies:
            self._holding = self._chance.choice(["place", "copies", "linked"])
        self.diary.append(f"  to {self._holding}")

    def delete_record(self):
        """Only the record can say that a file was a task's, if nothing declares it so. The user removes those."""
        self._kill()
        self._settle()
        wait_for(lambda: self._holding != "place" or self._world.is_still(), TIMEOUT, PAUSE)
        self._oracle.excuse(self._tasks)
        shutil.rmtree(self._world.work / ".dispatcher", ignore_errors=True)
        for task in self._tasks:
            shutil.rmtree(self._world.work / task.folder / "tmp", ignore_errors=True)
            for ending in ("first", *(("out", "restart", "seen", "nonce") if task.everything else ())):
                (self._world.work / task.path(ending)).unlink(missing_ok=True)
        self._put_states_back(self._tasks)
        here = [self._world.read(task.path("out")) for task in self._tasks]
        self._oracle.precious = {
            text: what for text, what in self._oracle.precious.items() if text in here or "plot" in text
        }
        forgotten = self._world.waiting().values() if self._holding == "place" else ()
        self.start()
        wait_for(lambda: not any(map(self._world.processes.has, forgotten)), 10, PAUSE)

    def purge(self):
        self._settle()
        self._oracle.excuse(self._tasks)
        self._oracle.may_lack_remote_outputs = True
        self._world.purge()

    def cancel(self):
        self._oracle.excuse(self._tasks)
        self._command("cancel")

    def clean(self):
        self.cancel()
        self._command("clean", "--force")

    def kill_a_job(self):
        """With no chance of a last word."""
        self._settle()
        if waiting := self._world.waiting():
            self._oracle.excuse(self._tasks)
            with contextlib.suppress(ProcessLookupError):
                self._world.kill_job(os.getsid(waiting[self._chance.choice(sorted(waiting))]))

    def let_jobs_end(self):
        self._kill()
        self._world.open_gates()
        wait_for(lambda: not self._world.processes.all(), TIMEOUT, PAUSE)

    # Moves

    def start(self):
        """Leave it running once a task waits at its gate."""
        self._kill()
        for task in self._chance.sample(self._tasks, self._chance.randint(1, 2)):
            (self._world.root / "gates" / task.name).touch()
        self._run_answering(until=self._is_held_at_a_gate)
        self._oracle.none_runs_beside_itself()

    def start_and_kill(self):
        self.start()
        self._kill()

    def start_and_cancel(self):
        self.start()
        self.cancel()

    def kill_at_random(self):
        self._run()
        wait_for(lambda: not self._is_driving(), self._chance.uniform(0, 0.4), PAUSE)
        self._kill()

    def finish(self):
        self._world.open_gates()
        self._wait()
        for _ in range(TRIES):
            self._run_answering()
            if self.status == 0:
                return
        raise ViolationError("finish", [f"{TRIES} runs with every gate open, and none exited with 0"])

    def carry_on(self):
        """So that changes also come several at a time."""

    # Giving commands

    def _run_answering(self, until=lambda: False):
        self._run()
        self._wait(until)
        if self.status == 2 and "on_change" in self.output:
            if "Put it back" in self.output:
                self.cancel()
                self._put_states_back(self._tasks)
            self._run("--on-change", "rerun")
            self._wait(until)

    def _put_states_back(self, tasks):
        for task in (each for each in tasks if each.sort == "rewrites"):
            if self._world.read(task.path("state")) != self._oracle.written[task.path("state")]:
                self._oracle.excuse([task])
                self._world.write(task.path("state"), self._oracle.written[task.path("state")])

    def _run(self, *flags):
        self._kill()
        in_place, is_store = self._holding == "place", self._holding == "store"
        resources = {"group_size": self._group_size, "max_jobs": 3, "pool": self._pool}
        resources |= {"linger": self._linger} if self._is_a_graph else {}
        resources["envs"] = {
            "T": self._temperature,
            "U": "U0" if is_store else "$OUTER",
            "CONTROL": str(self._world.root),
        }
        if is_store:
            resources["kwargs"] = {"yarn_path": str(self._world.root)}
        tasks = [task.declaration(self._world.helper, in_place, self._state_is_an_output) for task in self._tasks]
        self._world.save({"work_base": "work", **self._where(), "resources": resources, "task_list": tasks})
        self._driver, self.status = self._launch(["run", "submission.json", "--check-interval", "0.1", *flags]), None

    def _where(self):
        return {"machine": self._world.machine(self._holding, self._machine)}

    def _command(self, name, *flags):
        command = self._launch([name, "work", *flags])
        if not wait_for(lambda: (self._is_driving(), self._has_ended(command))[1], TIMEOUT, PAUSE):
            self._has_ended(command, kill=True)
            raise ViolationError("commands", [f"`{name}` hung"])

    def _launch(self, words):
        log = self._world.root / "said" / f"{len(self.diary):03}.log"
        self.diary.append(f"  $ dispatcher {' '.join(words)} >{log.name}")
        return (
            self._world.start(words, {"OUTER": self._variable}, log),
            words,
            log,
            len(self._world.ledger()),
            time.monotonic(),
        )

    def _has_ended(self, command, kill=False):
        pid, words, log, *_ = command
        if kill:
            os.kill(pid, signal.SIGKILL)
        ended, code = os.waitpid(pid, 0 if kill else os.WNOHANG)
        if not ended:
            return False
        status = None if kill and os.WIFSIGNALED(code) else os.waitstatus_to_exitcode(code)
        self.output = log.read_text(errors="replace") if log.exists() else ""
        self.diary.append(f"  {words[0]} {'is killed' if status is None else f'exits {status}'}")
        if command is self._driver:
            self._driver, self.status = None, status
        self._oracle.after_command(words, status, self.output)
        if words[0] == "run" and status == 0:
            self._oracle.after_success(self._tasks, self._world.helper, {"T": self._temperature, "U": self._variable})
        return True

    def _is_driving(self):
        return self._driver is not None and not self._has_ended(self._driver)

    def _wait(self, until=lambda: False):
        if not wait_for(lambda: not self._is_driving() or until(), TIMEOUT, PAUSE):
            raise ViolationError("commands", ["`run` hung"])

    def _kill(self):
        if self._is_driving():
            self._has_ended(self._driver, kill=True)

    def _is_held_at_a_gate(self):
        """A task of an earlier driver may be there, and on its way out."""
        *_, lines, began = self._driver
        has_come = any(event == "waits" for event, *_ in self._world.ledger()[lines:])
        return bool(self._world.waiting()) and (has_come or time.monotonic() - began > 0.7)

    def _settle(self):
        """Until every task is at its gate or has ended."""

        def is_settled():
            last = {pid: event for event, _, pid in self._world.ledger()}
            return not any(event == "starts" and self._world.processes.has(pid) for pid, event in last.items())

        wait_for(lambda: not self._is_driving() or self._world.waiting(), TIMEOUT, PAUSE)
        wait_for(is_settled, TIMEOUT, PAUSE)

    # Writing

    def _new_task(self, name):
        sort = self._chance.choice(list(BODIES))
        is_alone = sort == "has_scratch" or self._chance.random() < 0.75
        task = Task(name, name if is_alone else "shared", sort, is_alone and self._chance.random() < 0.25)
        if self._is_a_graph:
            earlier = self._chance.sample(self._tasks, min(len(self._tasks), self._chance.choice([0, 1, 1, 1, 2, 3])))
            task = replace(task, producers=tuple((each.folder, each.name) for each in earlier))
            task = replace(task, keeps_its_nonce=not task.everything and self._chance.random() < 0.3)
            for each in earlier:
                self._oracle.consumers[each.name].add(name)
        self.diary.append(f"{task}")
        self._write(task.path("in"), "in0\n")
        self._write(task.path("sh"), task.script(self._world.library, "s0"))
        if sort == "rewrites":
            self._write(task.path("state"), "21\n")
        elif sort != "checkpoints" and not task.everything and self._chance.random() < 0.2:
            self._note(task.path("out"), f"last year's {name}\n")
        return task

    def _write(self, path, text):
        self._world.write(path, text)
        self._oracle.written[path] = text

    def _note(self, path, text):
        self._world.write(path, text)
        self._oracle.precious[text] = f"the user's {text!r}"

    def _pick(self):
        """Most often one that is under way."""
        waiting = [task for task in self._tasks if task.name in self._world.waiting()]
        task = self._chance.choice(waiting if waiting and self._chance.random() < 0.7 else self._tasks)
        self.diary.append(f"  {task.name}")
        return task


class UserOfSeveralMachines(User):
    changes = CHANGES | {"change_machine": 8}
    _numbers_of_machines = (0, 1)

    def change_machine(self):
        """Adding or dropping one is no reason to run or to ask."""
        self._kill()
        self._numbers_of_machines = self._chance.sample(range(3), self._chance.randint(1, 3))
        self.diary.append(f"  to {self._numbers_of_machines}")

    def _where(self):
        machines = (self._world.machine(self._holding, number) for number in self._numbers_of_machines)
        return {"machines": [{"machine": each, "resources": {"max_jobs": 1}} for each in machines]}
