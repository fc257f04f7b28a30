"""Play seeded sequences, and compare each run that exits with 0 with the commands by hand. Exits 1 on a violation.

A seed's remainder by 8 gives its holding, and whether it has a pool; with graphs, whether jobs linger.
"""

import argparse
import concurrent.futures
import functools
import importlib
import itertools
import multiprocessing
import pkgutil
import random
import shutil
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import dispatcher.engine
from dispatcher import Submission, cli
from tests.campaign.__main__ import program, seeds
from tests.campaign.by_hand.rules import RULES, RULES_OF_GRAPHS
from tests.campaign.by_hand.user import User, UserOfSeveralMachines
from tests.campaign.by_hand.world import HOLDINGS, World
from tests.campaign.oracle import ViolationError


def with_open_runs():
    """The command line, whose `run` submits the tasks one by one, as a script would."""

    def one_by_one(self, *, check_interval, on_change=None, **_):
        tasks, self.belonging_tasks = self.belonging_tasks, []
        with self.open(check_interval=check_interval, on_change=on_change) as run:
            for task in tasks:
                future = run.submit(task)
                concurrent.futures.wait([future], random.choice([0, 0, 0.05, 0.5]))

    Submission.run_submission = one_by_one
    cli.main()


def play(arguments, seed):
    """Returns the seed, and the check that is violated with a report, if one is."""
    holding, pool = HOLDINGS[seed % 4], seed % 8 >= 4
    if arguments.machines and holding != "store":
        holding = "copies"
    command = arguments.program or (with_open_runs if arguments.open else cli.main)
    world = World(Path(tempfile.mkdtemp(prefix=f"dispatcher-by-hand-{seed}-")).resolve(), command)
    user = (UserOfSeveralMachines if arguments.machines else User)(
        world, random.Random(seed), holding, pool, arguments.graphs
    )
    check, report = None, ""
    try:
        user.play(arguments.steps)
    except ViolationError as violation:
        story = textwrap.indent("\n".join([*user.diary, "", str(violation), "", user.output.strip()]), "  ")
        check, report = violation.check, f"Seed {seed}, {holding}{', pool' * pool}, in {world.root}\n{story}"
    finally:
        world.processes.end()
        if not (check and arguments.keep):
            shutil.rmtree(world.root)
    return seed, check, report


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign.by_hand", description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0-1999", help="such as 0-9,20")
    parser.add_argument("--steps", type=int, default=3, help="changes of mind in a sequence")
    parser.add_argument("--graphs", action="store_true", help="tasks read each other's results")
    parser.add_argument("--open", action="store_true", help="tasks are submitted to an open run")
    parser.add_argument("--machines", action="store_true", help="several machines, which come and go")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--program", type=program, help="another build's `dispatcher`")
    parser.add_argument("--without", choices=RULES | RULES_OF_GRAPHS, help="switch a rule off")
    parser.add_argument("--first", action="store_true", help="stop at the first violation")
    parser.add_argument("--keep", action="store_true", help="keep the files of a sequence with a violation")
    arguments = parser.parse_args()
    for package in (dispatcher.engine, cli):  # Once, and not in each command.
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    if arguments.without:
        (RULES | RULES_OF_GRAPHS)[arguments.without]()
    red, played, todo = defaultdict(list), 0, iter(arguments.seeds)
    with multiprocessing.get_context("fork").Pool(arguments.workers) as workers:
        batch = 2 * arguments.workers if arguments.first else len(arguments.seeds)
        while not red and (some := list(itertools.islice(todo, batch))):
            for seed, check, report in workers.imap_unordered(functools.partial(play, arguments), some):
                played += 1
                if check:
                    print(report, flush=True)
                    red[check].append(seed)
    print(f"{sum(map(len, red.values()))} of {played} sequences had a violation")
    for check, found in red.items():
        print(f"  {check}: seeds {','.join(map(str, sorted(found)))}")
    sys.exit(bool(red))


if __name__ == "__main__":
    main()
