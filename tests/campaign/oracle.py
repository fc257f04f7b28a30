"""The checks. Each takes the history and the work dir's files, as {path: text}, and yields what is wrong.

They are made when no command is running. Where a race leaves the right answer open, they accept both.
"""

import re

from tests.campaign.tasks import Stamp

SUPERSEDED = ".dispatcher/superseded/"
STATUSES = {0, 1, 2, 3, 4, 130, 141, 143}
REASON = re.compile(r"runs? again")
WARNING = re.compile(r"warning", re.IGNORECASE)


def results(history, files):
    """After exit 0, each listed task's result is whole, and of its current command and inputs."""
    session = history.sessions[-1]
    for task in session.tasks if session.is_success else ():
        faults = [_faults(history, files, each, inputs) for each, inputs in _acceptable(history, session, task)]
        if all(faults):
            wanted = " or ".join(repr(str(stamp)) for stamp in history.stamps(session, task))
            yield f"exit 0, but {task.name} is not {wanted}: {'; '.join(min(faults, key=len))}"


def _faults(history, files, task, inputs):
    stamp, faults = task.stamp(inputs), []
    for path in task.results(inputs):
        if path not in files:
            faults.append(f"{path} is missing")
        elif Stamp.parse(files[path]) != stamp and not _is_users_change(history, path, files[path], stamp):
            faults.append(f"{path} holds {files[path]!r}")
    return faults


def _is_users_change(history, path, text, stamp):
    """A result is the user's own file, so one that they wrote over after it was made may stay as it is."""
    times = [each.time for each in history.writings if (each.path, each.text) == (path, text)]
    ends = [each.ended for each in history.executions if each.stamp == stamp and each.ended]
    return bool(times and ends) and min(ends) < max(times)


def _acceptable(history, session, task):
    """The (task, inputs) whose result may stand for this task: its own, and those that the user chose to keep."""
    current = history.stamps(session, task)
    found = [(task, stamp.inputs) for stamp in current]
    for index, answered in enumerate(history.sessions):
        listed = [stamp for each in answered.tasks for stamp in history.stamps(answered, each)]
        if answered.answer != "keep" or set(listed).isdisjoint(current):
            continue
        earlier = [each for before in history.sessions[:index] for each in before.tasks if each.folder == task.folder]
        for old in dict.fromkeys(earlier):
            for each in (answered, session):
                found += [(old, stamp.inputs) for stamp in history.stamps(each, old)]
            # The question is also asked about an input that changed under its task, or under the driver.
            if history.in_place or "changed during the run" in history.sessions[index - 1].output:
                found += [(old, inputs) for inputs in _inputs_read(history, old, answered.ended)]
    return found


def _inputs_read(history, task, until):
    stamps = [each.stamp for each in history.executions if each.began < until]
    return [stamp.inputs for stamp in stamps if stamp == task.stamp(stamp.inputs)]


def leftovers(history, files):
    """After exit 0, no file that the same command made from earlier inputs passes for a result without a warning."""
    session = history.sessions[-1]
    for task in session.tasks if session.is_success else ():
        result = Stamp.parse(files.get(task.main_output))
        if result not in history.stamps(session, task):
            continue  # It was kept, or is a matter for `results`.
        for path, text in files.items():
            stamp = Stamp.parse(text)
            is_old = stamp and stamp != result and stamp == task.stamp(stamp.inputs)
            is_piece = is_old and path in task.results(stamp.inputs) and path not in task.results(result.inputs)
            if is_piece and _lacks_warning(history, stamp):
                yield f"exit 0 and no warning, but {path} is left from {stamp.inputs}; the inputs are {result.inputs}"


def _lacks_warning(history, stamp):
    made = [each for each in history.executions if each.stamp == stamp]
    if history.in_place and not any(_was_delivered(history, each) for each in made):
        return False  # In place, nobody can tell what an unfinished task wrote from the user's own files.
    since = min((each.began for each in made), default=0)
    return not any(WARNING.search(each.output) for each in history.sessions if each.ended >= since)


def user_files(history, files):
    """What the user last wrote in each file is still there, or has been set aside."""
    set_aside = {text for path, text in files.items() if path.startswith(SUPERSEDED)}
    for writing in {each.path: each for each in history.writings}.values():
        now = files.get(writing.path)
        if now != writing.text and writing.text not in set_aside and not _may_be_replaced(history, writing):
            fate = "is gone" if now is None else f"holds {now!r}"
            yield f"the user's {writing.text!r} is lost: {writing.path} {fate}"


def _may_be_replaced(history, writing):
    """A file under a declared output name gives way to a task that was submitted after it was written."""
    folder = writing.path.partition("/")[0]
    return writing.is_output_name and any(
        each.stamp.folder == folder and each.began > writing.time for each in history.executions
    )


def repeats(history, files):
    """Nothing runs beside itself, and finished work starts again only after a line that says so."""
    for again in history.executions:
        if any(_ran_beside(history, each, again) for each in history.executions):
            yield f"{' '.join(again.stamp)} ran beside itself"
        ends = [each.ended for each in history.executions if _is_repeated_by(history, each, again)]
        if not ends:
            continue
        between = [each for each in history.sessions if each.ended >= max(ends) and each.began <= again.began]
        if not any(REASON.search(each.output) for each in between):
            yield f"{' '.join(again.stamp)} had finished, and started again with no reason given"


def _ran_beside(history, first, again):
    if first is again or (first.stamp, first.copy) != (again.stamp, again.copy) or first.ended is None:
        return False
    return first.began <= again.began < first.ended and not _was_disturbed(history, first)


def _is_repeated_by(history, first, again):
    if first.stamp != again.stamp or first.ended is None or first.ended > again.began:
        return False
    if _was_delivered(history, first, again.began):
        return first.copy <= again.copy
    # A copy of a work dir has only the results that were home, and leaves its original's jobs alone.
    return first.copy == again.copy and not _was_disturbed(history, first)


def _was_delivered(history, execution, until=float("inf")):
    """Whether a run has claimed success with this result."""
    return execution.ended is not None and any(
        execution.stamp in history.stamps(session, task)
        for session in history.sessions
        if session.is_success and session.copy == execution.copy and execution.ended < session.ended < until
        for task in session.tasks
    )


def _was_disturbed(history, execution):
    """Whether it may have been cancelled, revoked or purged before its job had noted its end."""
    began, noted = execution.began, execution.ended + history.margin
    if any(began <= time <= noted for time in history.purges):
        return True
    overlapping = [each for each in history.sessions if began <= each.ended and each.began <= noted]
    return any(_may_stop(history, each, execution.stamp) for each in overlapping)


def _may_stop(history, session, stamp):
    if session.words[0] == "cancel" or session.answer == "rerun":
        return True
    rivals = [task for task in session.tasks if task.folder == stamp.folder]
    return any(stamp != other for task in rivals for other in history.stamps(session, task))


def commands(history, files):
    """No command hangs, prints a traceback, or exits with a status that is not documented."""
    for session in history.sessions:
        name = f"`{' '.join(session.words)}`"
        if session.hung:
            yield f"{name} hung"
        elif "Traceback (most recent call last)" in session.output:
            yield f"{name} printed a traceback"
        elif not session.killed and session.status not in STATUSES:
            yield f"{name} exited with {session.status}"


CHECKS = {check.__name__: check for check in (results, leftovers, user_files, repeats, commands)}


class ViolationError(Exception):
    def __init__(self, check, faults):
        super().__init__("\n".join(f"{check}: {fault}" for fault in faults))
        self.check = check


def judge(history, files, checks):
    for name in checks:
        if faults := list(CHECKS[name](history, files)):
            raise ViolationError(name, faults)
