"""What the user does. An action that has nothing to act on does nothing."""

import contextlib
import itertools
import os
import random
import shutil
import time
from dataclasses import replace

from tests.campaign.history import Writing
from tests.campaign.oracle import ViolationError
from tests.campaign.project import read_files, wait_for
from tests.campaign.tasks import COMMON_INPUT, COMMON_OUTPUT, FIRST, LATER, STAGES, Shape, Stamp, Task
from tests.support.killing import kill_job

TRIES = 4

# Each step is a change and then a move; the numbers are weights.
CHANGES = {
    "edit_input": 6,
    "undo_edit": 3,
    "add_task": 1,
    "remove_task": 1,
    "restage": 2,
    "change_command": 2,
    "change_outputs": 2,
    "delete_result": 3,
    "write_note": 1,
    "write_under_output_name": 2,
    "copy_work_dir": 1,
    "move_work_dir": 1,
    "purge_all": 1,
    "purge_oldest": 1,
    "purge_output": 1,
}
# In place there is no remote folder, and a task itself writes over a file under its output name.
NOT_IN_PLACE = {"purge_all", "purge_oldest", "purge_output", "write_under_output_name"}
MOVES = {
    "start": 5,
    "start_and_kill": 4,
    "kill_at_random": 3,
    "finish": 4,
    "let_jobs_end": 2,
    "open_gate": 2,
    "poll": 2,
    "fetch": 1,
    "clean": 1,
    "cancel": 1,
    "carry_on": 2,
}
POOL_MOVES = {"kill_job": 5}


def plan(seed, steps, settings):
    """The actions' names, which depend on the seed alone."""
    chance = random.Random(f"{seed} plan")
    names = [chance.choice(["start", "start_and_kill", "finish"])]
    changes = {name: weight for name, weight in CHANGES.items() if not (settings.in_place and name in NOT_IN_PLACE)}
    for _ in range(steps):
        for table in (changes, {**MOVES, **POOL_MOVES} if settings.pool else MOVES):
            names += chance.choices(list(table), list(table.values()))
    return [*names, "finish"]


class User:
    def __init__(self, project, terminal, history, seed):
        self._project, self._terminal, self._history, self._seed = project, terminal, history, seed
        self._chance = random.Random(f"{seed} tasks")
        self._numbers = itertools.count()
        self._tasks, self._edits = {}, []
        if project.settings.common_input:
            self._write(COMMON_INPUT, "model")
        self._add_task(gated=False)
        self._add_task(gated=True)
        for _ in range(self._chance.randint(2, 5) if project.settings.pool else self._chance.randint(0, 2)):
            self.add_task()

    def act(self, index, name):
        # Each action has its own dice, so that a race in one changes none of the later ones' throws.
        self._chance = random.Random(f"{self._seed} {index}")
        self._terminal.is_driving()
        self._history.actions.append(name)
        getattr(self, name)()

    # Changes

    def edit_input(self):
        task = self._pick_preferring_running()
        is_common = task.common_input and self._chance.random() < 0.25
        path = COMMON_INPUT if is_common else task.own_input
        self._edits.append((path, self._history.texts(path, time.time(), time.time())[0]))
        self._write(path, "model" if is_common else "in")

    def undo_edit(self):
        if self._edits:
            self._save(*self._edits.pop())

    def add_task(self):
        self._add_task(gated=self._chance.random() < 0.4)

    def remove_task(self):
        task = self._pick()
        if len(self._listed(task.stage)) > 1:
            del self._tasks[task.name]
            self._say(task.name)

    def restage(self):
        """Give a finished task's folder a later stage, and start that."""
        free = [task for task in self._listed(FIRST) if f"{task.folder}.{LATER}" not in self._tasks]
        if not free:
            return
        self._finish(FIRST)
        first = self._chance.choice(free)
        shape = first.shape if first.shape in (Shape.DAT, Shape.STAR) else self._chance.choice([Shape.DAT, Shape.STAR])
        later = replace(first, stage=LATER, shape=shape, gated=self._chance.random() < 0.6, declares_extra=False)
        self._declare(later)
        self._write(later.own_input, "in")
        self._start(LATER)

    def change_command(self):
        self._declare(replace(self._pick(), version=next(self._numbers)))

    def change_outputs(self):
        task = self._pick()
        self._declare(replace(task, declares_extra=not task.declares_extra))

    def delete_result(self):
        self._terminal.kill()
        self._settle()
        busy = {each.stamp.folder for each in self._project.running()} if self._history.in_place else set()
        results = self._outputs_in(self._project.work, busy)
        parts = [path for path in results if path.parent.name == COMMON_OUTPUT]
        if parts and self._chance.random() < 0.2:
            self._say(COMMON_OUTPUT)
            shutil.rmtree(self._project.work / COMMON_OUTPUT)
        elif results:
            self._delete([self._chance.choice(parts if parts and self._chance.random() < 0.4 else results)])

    def write_note(self):
        self._write(f"{self._pick().folder}/notes{next(self._numbers)}.{self._chance.choice(['txt', 'dat'])}", "note")

    def write_under_output_name(self):
        self._settle()
        if running := [task for task in self._tasks.values() if task.gated and self._project.is_running(task)]:
            self._write(self._chance.choice(running).main_output, "note", is_output_name=True)

    def copy_work_dir(self):
        self._terminal.kill()
        self._settle()
        self._project.copy_work_dir()

    def move_work_dir(self):
        self._terminal.kill()
        if self._history.in_place and self._project.processes.all():
            self.cancel()  # Jobs in place do not survive a move.
            self._settle()
        self._project.move_work_dir()

    def purge_all(self):
        with self._purging():
            for folder in self._project.remote.iterdir():
                shutil.rmtree(folder, ignore_errors=True)

    def purge_oldest(self):
        """Spares what a running task has written so far: nobody could know that it was ever there."""
        with self._purging():
            files, ages = read_files(self._project.remote), {}
            busy = {each.stamp for each in self._project.running()}
            for name, text in files.items():
                path = self._project.remote / name
                with contextlib.suppress(FileNotFoundError):
                    if Stamp.parse(text) not in busy:
                        ages[path] = path.stat().st_ctime
            if ages:
                limit = sorted(ages.values())[int(len(ages) * self._chance.uniform(0.1, 0.9))]
                self._delete([path for path, age in ages.items() if age <= limit])

    def purge_output(self):
        with self._purging():
            busy = {each.stamp.folder for each in self._project.running()}
            if outputs := self._outputs_in(self._project.remote, busy):
                self._delete([self._chance.choice(outputs)])

    # Moves

    def start(self):
        """Run the script from its top, and leave it running if a task waits at its gate."""
        for stage in self._stages():
            self._start(stage)
            if not self._terminal.last_run.is_success:
                break

    def start_and_kill(self):
        self.start()
        self._terminal.kill()

    def kill_at_random(self):
        if self._chance.random() < 0.5:
            self._project.open_gates()
        self._terminal.run(self._listed(self._chance.choice(self._stages())))
        seconds = self._terminal.start_up * self._chance.uniform(0.8, 2.5)
        wait_for(lambda: not self._terminal.is_driving(), seconds)
        self._terminal.kill()

    def finish(self):
        self._project.open_gates()
        self._terminal.wait()
        for stage in self._stages():
            self._finish(stage)

    def let_jobs_end(self):
        """With no driver to see it."""
        self._terminal.kill()
        self._project.open_gates()
        wait_for(lambda: not self._project.processes.all(), 10)

    def kill_job(self):
        """One whose task waits at its gate, with no chance of a last word."""
        self._settle()
        if running := self._project.running():
            execution = self._chance.choice(running)
            self._say(execution.stamp.folder)
            with contextlib.suppress(ProcessLookupError):
                kill_job(str(os.getsid(execution.pid)))

    def open_gate(self):
        task = self._pick_preferring_running()
        self._say(task.name)
        self._project.open_gate(task)

    def poll(self):
        self._close_gates()
        self._terminal.run(self._listed(self._chance.choice(self._stages())), "--exit-on-submit")
        self._terminal.wait()

    def fetch(self):
        self._terminal.command("fetch")

    def clean(self):
        self._terminal.command("clean")

    def cancel(self):
        self._terminal.command("cancel")

    def carry_on(self):
        """So that changes also come several at a time."""

    # The parts of actions

    def _start(self, stage):
        self._close_gates()
        self._terminal.run(self._listed(stage))
        self._terminal.wait(until=self._is_held_at_a_gate)

    def _is_held_at_a_gate(self):
        has_got_going = time.time() - self._terminal.last_run.began > 2 * self._terminal.start_up + 0.5
        return has_got_going and self._project.is_quiet_for(0.5) and self._project.running()

    def _finish(self, stage):
        self._project.open_gates()
        for _ in range(TRIES):
            self._terminal.run(self._listed(stage))
            self._terminal.wait()
            if self._terminal.last_run.is_success:
                return
            if "`dispatcher cancel` first" in self._terminal.last_run.output:
                self.cancel()
        raise ViolationError("finish", [f"{TRIES} runs with every gate open, and none exited 0"])

    def _close_gates(self):
        for task in self._tasks.values():
            self._project.close_gate(task)

    def _settle(self):
        """Wait until every task is at its gate or has ended, and its job has noted that."""
        began, margin = time.monotonic(), self._history.margin

        def is_settled():
            is_quiet = time.monotonic() - began > margin and self._project.is_quiet_for(margin)
            return is_quiet or not self._project.processes.all()

        wait_for(is_settled, 30)
        self._terminal.is_driving()

    @contextlib.contextmanager
    def _purging(self):
        self._settle()
        began = time.time()
        yield
        self._history.purges += [began, time.time()]

    def _outputs_in(self, folder, busy):
        stamps = {name: Stamp.parse(text) for name, text in read_files(folder).items() if not name.startswith(".")}
        return [folder / name for name, stamp in stamps.items() if stamp and stamp.folder not in busy]

    def _delete(self, paths):
        self._say(str(paths[0].relative_to(self._project.root)) if len(paths) == 1 else f"{len(paths)} files")
        for path in paths:
            path.unlink(missing_ok=True)

    def _add_task(self, gated):
        settings = self._project.settings
        task = Task(
            f"t{next(self._numbers)}",
            shape=self._chance.choice(list(Shape)),
            gated=gated,
            common_input=settings.common_input,
            common_output=settings.common_output,
        )
        self._declare(task)
        self._write(task.own_input, "in")

    def _declare(self, task):
        """A driver that is running keeps the list that it was given."""
        self._tasks[task.name] = task
        gate = ", gated" if task.gated else ""
        self._say(f"{task.folder} runs {task.command} for {task.declaration()['backward_files']}{gate}")

    def _write(self, path, word, is_output_name=False):
        self._save(path, f"{word}{next(self._numbers)}", is_output_name)

    def _save(self, path, text, is_output_name=False):
        self._project.write(path, text)
        self._history.writings.append(Writing(path, text, time.time(), is_output_name))
        self._say(f"{path} = {text}")

    def _say(self, detail):
        self._history.actions.append(f"  {detail}")

    def _listed(self, stage):
        return [task for task in self._tasks.values() if task.stage == stage]

    def _stages(self):
        return [stage for stage in STAGES if self._listed(stage)]

    def _pick(self):
        return self._chance.choice(list(self._tasks.values()))

    def _pick_preferring_running(self):
        tasks = self._chance.sample(list(self._tasks.values()), len(self._tasks))
        if self._chance.random() < 0.6:
            tasks.sort(key=self._project.is_running, reverse=True)
        return tasks[0]
