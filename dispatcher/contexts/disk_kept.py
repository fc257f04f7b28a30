"""The remote outputs of a context whose far side has a shell. The work is done there, by kept.sh."""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

from dispatcher.contexts.disk_leftovers import Survey
from dispatcher.contexts.kept import FOLDER, Kept
from dispatcher.contexts.leftovers import Held
from dispatcher.contexts.transfer import Inbox
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.helpers.disk import is_same_time
from dispatcher.helpers.lookup import Listing
from dispatcher.model import KeptResult, Run, Want
from dispatcher.script import layout, library
from dispatcher.script.words import expanding, quote

Work = Callable[[str, Iterable[str]], bytes]


def facts(work: Work, folder: str, names: Iterable[str]) -> dict[str, Held]:
    """Of each file that is or lies below one of the names, by its path from the folder."""
    found = Survey(_call(work, "facts", [folder], (f"./{name}" for name in names)))
    return {posixpath.normpath(held.name): held for held in found}


def _call(work: Work, function: str, words: Iterable[str], names: Iterable[str]) -> bytes:
    functions = f"{library.load('leftovers.sh')}\n{library.load('kept.sh')}"
    return work(f"{functions}\n{function} {' '.join(map(quote, words))}", names)


@dataclasses.dataclass
class DiskKept(Kept):
    """A mirror is named as a tree is, so that `keep_root` can be read as a run's folder."""

    work: Work
    run_path: Callable[[Run], str]
    get_files: Callable[[Run, Sequence[Want], Inbox], list[list[str]]]
    keep_root: str | None
    is_private: bool
    host: str = ""

    def take(self, run: Run, wants: Sequence[Want], earlier: Sequence[KeptResult]) -> list[KeptResult]:
        folder, root = self.run_path(run), self._root(run)
        bases = [f"{layout.tree(want.tree)}/{want.folder}".removesuffix("/.") for want in wants]
        starts = (
            f"{base}/{paths.fixed_part(each)}"
            for base, want in zip(bases, wants, strict=True)
            for each in want.patterns
        )
        there = facts(self.work, folder, starts)
        listing, results, pairs = Listing(there), list[KeptResult](), list[str]()
        for base, want in zip(bases, wants, strict=True):
            names = dict.fromkeys(name for each in want.patterns for name in listing.select(each, base))
            files = tuple((name, there[f"{base}/{name}"].size, there[f"{base}/{name}"].mtime_ns) for name in names)
            results.append(KeptResult(run.prefix, want.folder, want.tag, files))
            for name, path in zip(names, _paths_of(results[-1]), strict=True):
                pairs += [f"{folder}/{base}/{name}", path]
        new = set(pairs[1::2])
        ours = [each for each in earlier if each.place == run.prefix]
        pairs += [each for path in self._intact(run, ours) if path not in new for each in ("", path)]
        _call(
            self.work,
            "keep_files",
            [root, f"{folder}/{layout.tree('aside')}/{FOLDER}", str(int(self.is_private))],
            pairs,
        )
        return results

    def gone(self, run: Run, results: Sequence[KeptResult]) -> list[list[str]]:
        intact = self._intact(run, results)
        return [
            [
                file[0]
                for file, path in zip(result.files, _paths_of(result), strict=True)
                if file not in intact.get(path, ())
            ]
            for result in results
        ]

    def lend(self, run: Run, tree: str, results: Sequence[KeptResult]) -> None:
        root, folder = self._root(run), f"{self.run_path(run)}/{layout.tree(tree)}"
        pairs = ((f"{root}/{path}", f"./{path.partition('/')[2]}") for result in results for path in _paths_of(result))
        _call(self.work, "lend_files", [folder], (each for pair in pairs for each in pair))

    def get(self, run: Run, result: KeptResult, patterns: tuple[str, ...], inbox: Inbox) -> list[str]:
        names = tuple(name for name, _, _ in result.files if paths.covers(patterns, name))
        want = Want(result.place, result.folder, names, result.tag, True)
        return self.get_files(dataclasses.replace(run, id=self._root(run)), [want], inbox)[0] if names else []

    def remove(self, run: Run, results: Sequence[KeptResult]) -> None:
        _call(self.work, "remove_files", [self._root(run)], self._intact(run, results))

    def locations(self, run: Run, result: KeptResult) -> list[str]:
        root = self._root(run)
        return [f"{self.host}{root}/{path}" for path in _paths_of(result)]

    def _intact(self, run: Run, results: Sequence[KeptResult]) -> dict[str, set[tuple[str, int, int]]]:
        """By path: the files of these results that it holds."""
        listed = [pair for result in results for pair in zip(_paths_of(result), result.files, strict=True)]
        there = facts(self.work, self._root(run), (path for path, _ in listed)) if listed else {}
        found: dict[str, set[tuple[str, int, int]]] = {}
        for path, file in listed:
            if (held := there.get(path)) and held.size == file[1] and is_same_time(held.mtime_ns, file[2]):
                found.setdefault(path, set()).add(file)
        return found

    def _root(self, run: Run) -> str:
        given = self.keep_root or FOLDER
        if "$" in given or given.startswith("~"):
            script = f'(set -u; root={expanding(given)}; printf %s "$root") 2>/dev/null || :'
            if not (given := os.fsdecode(self.work(script, ()))):
                raise ConfigError(f"keep_root {self.keep_root} uses a variable that is not set on the machine")
        return posixpath.join(posixpath.dirname(self.run_path(run)), given.rstrip("/"))


def _paths_of(result: KeptResult) -> Iterator[str]:
    return (f"{layout.tree(result.place)}/{paths.join(result.folder, name)}" for name, _, _ in result.files)
