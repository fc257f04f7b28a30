"""Random pipelines whose results can be worked out without running them."""

import subprocess

from dispatcher import Task


def random_graph(chance, count):
    """Each task's producers, by name. They come before it."""
    names = [f"t{number}" for number in range(count)]
    return {
        name: chance.sample(names[:number], min(number, chance.choice([0, 1, 1, 2, 3])))
        for number, name in enumerate(names)
    }


def task_of(name, producers, before):
    """Its result is half written while it does `before`."""
    read = [f"../{each}/out" for each in producers]
    command = f"cat in >out; {before}; cat /dev/null {' '.join(read)} | cksum >>out"
    return Task(command, name, ["in", *read], ["out"])


def by_hand(graph, work):
    """The results of the commands, run in order on the inputs as they are."""
    results = {}
    for name, producers in graph.items():
        read = "".join(results[each] for each in producers)
        total = subprocess.run(["cksum"], input=read, capture_output=True, text=True, check=True).stdout
        results[name] = (work / name / "in").read_text() + total
    return results


def behind(graph, name):
    """The task, and all that come after it."""
    found = {name}
    for each, producers in graph.items():
        if found.intersection(producers):
            found.add(each)
    return found
