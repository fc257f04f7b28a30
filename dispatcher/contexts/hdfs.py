"""HDFS, through the hadoop program."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from dispatcher.contexts.base import COMMAND_TIMEOUT, Reply
from dispatcher.contexts.leftovers import Leftovers
from dispatcher.contexts.store import StoreContext
from dispatcher.contexts.store_leftovers import StoreLeftovers
from dispatcher.contexts.transfer import BLOCK
from dispatcher.errors import ConfigError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.helpers.disk import disk_errors
from dispatcher.model import Run
from dispatcher.script.layout import MANIFEST

ABSENT = r"^\w+: .*(No such file or directory|File does not exist)"
PERMANENT = (
    r"Permission denied|AccessControlException|GSSException|Client cannot authenticate|quota .*exceeded"
    r"|No FileSystem for scheme|Wrong FS|JAVA_HOME|not a directory"
)
UNFINISHED = "._COPYING_"
GLOB = re.compile(r"[*?\[\]{}\\]")
FILE_ROW = re.compile(r"^-\S{9}\S* +\S+ +\S+ +.+? +(\d+) \d{4}-\d\d-\d\d \d\d:\d\d (.+)$", re.M)

CLIENT = """\
store_get() {{
    store_said=$(hadoop fs -cat {root}/"$1" 2>&1 >"$2.part") && mv -f "$2.part" "$2" && return
    rm -f "$2.part"
    case $store_said in *"cat: "*"No such file or directory"*) return 1 ;; esac
    echo "$store_said" >&2
    return 2
}}
store_put() {{
    hadoop fs -put -f - {root}/"$2" <"$1" 2>/dev/null && return
    hadoop fs -mkdir -p {root}/"${{2%/*}}" && hadoop fs -put -f - {root}/"$2" <"$1" || return 2
}}
store_create() {{
    store_own=$2.${{CONTAINER_ID:-$(uname -n)}}.$$.tmp
    store_put "$1" "$store_own" || return 2
    hadoop fs -mv {root}/"$store_own" {root}/"$2" 2>/dev/null && return
    hadoop fs -rm -f -skipTrash {root}/"$store_own" >/dev/null
    hadoop fs -test -e {root}/"$2" && return 1
    return 2
}}"""


class HDFSContext(StoreContext):
    """Files travel through HDFS. `remote_root` is a path there, or an hdfs:// address."""

    client_programs = ("hadoop",)
    parallel_requests = 4  # Each starts a JVM.

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._root = (self.remote_root or "").rstrip("/")
        if GLOB.search(self._root) or self._root.startswith("-"):
            raise ConfigError(f"remote_root: hadoop would read {self._root!r} as a pattern or an option")

    @property
    def leftovers(self) -> Leftovers:
        return _Leftovers(self)

    def put_object(self, key: str, content: IO[bytes]) -> None:
        # Through a file: hadoop would take a stream that broke off for a whole one.
        with disk_errors(tempfile.gettempdir()):
            spool = tempfile.TemporaryFile()  # noqa: SIM115
        with spool:
            with disk_errors(tempfile.gettempdir()):
                shutil.copyfileobj(content, spool, BLOCK)
                spool.flush()
            path = f"{self._root}/{key}"
            reply = _fs("-put", "-f", "-", path, source=spool)
            if _is_absent(reply):
                _require(_fs("-mkdir", "-p", posixpath.dirname(path)))
                reply = _fs("-put", "-f", "-", path, source=spool)
            _require(reply)

    def create_object(self, key: str, content: bytes) -> None:
        # Two writers of one name share its unfinished copy; a rename is atomic, and fails if the name is taken.
        own = f"{key}.{os.urandom(6).hex()}.tmp"
        self.put_object(own, io.BytesIO(content))
        moved = _fs("-mv", f"{self._root}/{own}", f"{self._root}/{key}")
        if moved.status:
            self.delete_objects([own])
            if _fs("-test", "-e", f"{self._root}/{key}").status:
                _require(moved)

    def get_object(self, key: str, offset: int = 0) -> Iterable[bytes] | None:
        with contextlib.ExitStack() as cleanup:
            with disk_errors(tempfile.gettempdir()):
                spool = cleanup.enter_context(tempfile.TemporaryFile())
            reply = _fs("-cat", self._literal(key), sink=spool)
            if _is_absent(reply):
                return None
            _require(reply)
            spool.seek(offset)
            cleanup.pop_all()
        return _blocks(spool)

    def list_objects(self, prefix: str) -> Iterable[tuple[str, int]]:
        reply = _fs("-ls", "-R", self._literal(prefix) + "*")
        if not _is_absent(reply):  # Also said of a file that is renamed while the others are listed.
            _require(reply)
        # However hadoop spells the root, a key begins where the prefix does.
        root = posixpath.basename(posixpath.normpath(re.sub(r"^\w+://[^/]*", "", self._root) or "/")).strip(".")
        start = re.compile(rf"(?:^|/){re.escape(root + '/' if root else '')}({re.escape(prefix)}.*)")
        return [
            (found[1], int(size))
            for size, path in FILE_ROW.findall(reply.text)
            if not path.endswith(UNFINISHED) and (found := start.search(path))
        ]

    def delete_objects(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), 500):
            _require(_fs("-rm", "-f", "-skipTrash", *map(self._literal, keys[start : start + 500])))

    def remove(self, run: Run) -> None:
        # The manifest goes first: without it a late copy of a job runs nothing. Here folders need removing too.
        self.delete_objects([f"{run.id}/{MANIFEST}"])
        _require(_fs("-rm", "-r", "-f", "-skipTrash", self._literal(run.id)))

    def set_access(self, run: Run) -> None:
        if self.private_folders:
            _require(_fs("-chmod", "700", self._literal(run.id)))

    def client_script(self) -> str:
        return CLIENT.format(root=shlex.quote(self._root))

    def _literal(self, key: str) -> str:
        return self._root + "/" + GLOB.sub(r"\\\g<0>", key)


class _Leftovers(StoreLeftovers):
    def keep(self, run: Run, lot: str, copies: Iterable[str]) -> None:
        store = self._store
        assert isinstance(store, HDFSContext)
        _require(_fs("-mkdir", "-p", f"{store._root}/{lot}"))
        _require(_fs("-chmod", "700", store._literal(lot)))
        super().keep(run, lot, copies)


def failure(program: str, reply: Reply) -> RemoteError:
    """The error for a Hadoop program that failed."""
    permanent = reply.status in (126, 127) or re.search(PERMANENT, reply.err or reply.text, re.I)
    return (RemoteError if permanent else TryLaterError)(f"{program} failed: {reply.words}")


def _require(reply: Reply) -> None:
    if reply.status:
        raise failure("hadoop fs", reply)


def _is_absent(reply: Reply) -> bool:
    return reply.status == 1 and bool(re.search(ABSENT, reply.err, re.M))


def _blocks(spool: IO[bytes]) -> Iterator[bytes]:
    with spool:
        while block := spool.read(BLOCK):
            yield block


def _fs(*arguments: str, source: IO[bytes] | None = None, sink: IO[bytes] | None = None) -> Reply:
    """Run `hadoop fs`, for as long as it goes on reading or writing."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        if source:
            source.seek(0)
            os.lseek(source.fileno(), 0, os.SEEK_SET)  # An earlier child has moved it behind Python's back.
        try:
            process = subprocess.Popen(
                ["hadoop", "fs", *arguments],
                stdin=source or subprocess.DEVNULL,
                stdout=sink or out,
                stderr=err,
                start_new_session=True,
            )
        except OSError as error:
            raise RemoteError(f"cannot run hadoop ({error.strerror}): put Hadoop's bin folder on PATH") from None
        try:
            _wait(process, (source or sink or out).fileno())
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        out.seek(0)
        err.seek(0)
        return Reply(process.returncode, out.read(), err.read().decode(errors="replace"))


def _wait(process: subprocess.Popen[bytes], descriptor: int) -> None:
    reached = 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(COMMAND_TIMEOUT)
            return
        before, reached = reached, os.lseek(descriptor, 0, os.SEEK_CUR)
        if reached == before:
            raise UnknownOutcomeError(f"hadoop fs made no progress in {COMMAND_TIMEOUT} s")
