"""Small content that one upload needs in many places. It travels once, and no process is started for any one copy.

The upload carries the content, and a tar header for each place. On the far side `cat` strings them together into a
second archive. So each copy is a file of its own, with its own mode and time, as if it had travelled.
"""

from __future__ import annotations

import itertools
import os
import tarfile
from collections.abc import Iterator

from dispatcher.contexts import archive
from dispatcher.script import layout


class Repeats:
    def __init__(self) -> None:
        self._folder = f"{layout.BLOBS}/.{os.urandom(4).hex()}"
        self._copies: list[tuple[str, archive.Entry]] = []

    def add(self, digest: str, entry: archive.Entry) -> None:
        self._copies.append((digest, entry))

    def entries(self) -> Iterator[archive.Entry]:
        """The pieces of the second archive, and the list of their order."""
        if not self._copies:
            return
        for digest, entry in dict(self._copies).items():
            padding = archive.padding(entry.size)
            blocks = itertools.chain(entry.blocks, [padding])
            yield archive.Entry(f"{self._folder}/{digest}", entry.size + len(padding), blocks, 0o600)
        for number, (_, entry) in enumerate(self._copies):
            yield self._piece(f"h{number}", archive.header_of(entry))
        yield self._piece("end", bytes(2 * tarfile.BLOCKSIZE))
        order = "".join(f"h{number} {digest}\n" for number, (digest, _) in enumerate(self._copies))
        yield self._piece("order", f"{order}end\n".encode())

    def script(self) -> str:
        """To run in the run's folder once the entries are there. Status 75, try later, is for a purged piece."""
        if not self._copies:
            return ""
        return (
            f"(cd {self._folder} && exec <order || exit 123; xargs cat) | tar -xof -\n"
            'case "${PIPESTATUS[*]}" in "0 0") ;; 123*) exit 75 ;; *) exit 1 ;; esac\n'
            f"rm -rf {self._folder}\n"
        )

    def _piece(self, name: str, data: bytes) -> archive.Entry:
        return archive.Entry(f"{self._folder}/{name}", len(data), [data], 0o600)
