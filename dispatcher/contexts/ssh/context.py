"""Runs on a host that is reached over SSH. Files travel as streamed archives."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dargs import Argument

from dispatcher.config import secrets
from dispatcher.config.checking import Option, Required, at_least, one_line, one_of
from dispatcher.contexts import archive
from dispatcher.contexts.base import COMMAND_TIMEOUT, Reply, ShellContext
from dispatcher.contexts.disk_kept import DiskKept
from dispatcher.contexts.disk_leftovers import DiskLeftovers
from dispatcher.contexts.disk_shelf import DiskCache, DiskShelf
from dispatcher.contexts.local import REMOVE
from dispatcher.contexts.logbox import LONG_LOG
from dispatcher.contexts.shelf import Cache, Source
from dispatcher.contexts.ssh.transport import Call, Transport
from dispatcher.contexts.transfer import LARGE, Inbox, Outbox, UnreadableError
from dispatcher.errors import ConfigError, MissingFileError, RemoteError, TryLaterError
from dispatcher.helpers import log, paths
from dispatcher.helpers.lookup import Listing
from dispatcher.model import Parcel, Run, Want
from dispatcher.script import layout, library
from dispatcher.script.layout import FOLDERS, MANIFEST
from dispatcher.script.words import expanding, quote

_SECRETS = ("password", "passphrase", "totp_secret")
_PASSING = re.compile(r"Stale (NFS )?file handle|Input/output error|temporarily unavailable|transport endpoint", re.I)


class SSHContext(ShellContext):
    """A login node or workstation reached over SSH."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._transport: Transport | None = None
        self._facts: tuple[str, int] | None = None
        self._lock = threading.Lock()
        for key in ("key_filename", "known_hosts_file"):
            if file := self.remote_profile[key]:
                self.remote_profile[key] = os.path.abspath(os.path.expanduser(file))
        if self.remote_profile["transport"] == "openssh" and any(map(self.remote_profile.get, _SECRETS)):
            raise ConfigError("remote_profile: a password, passphrase or totp_secret needs transport 'paramiko'")

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return [
            Required("hostname", str, "The host, or an alias from `~/.ssh/config`.", check=one_line),
            Option("username", str, None, "By default, what the ssh config says.", check=one_line),
            Option("port", int, 22, "The ssh config's port counts unless this differs.", check=at_least(1, 65535)),
            Option("timeout", int, 10, "Seconds allowed for connecting.", check=at_least(1)),
            Option("password", str, None, "Tried after keys; also answers password prompts.", secret=True),
            Option("key_filename", str, None, "A private key."),
            Option("passphrase", str, None, "The key's passphrase.", secret=True),
            Option("look_for_keys", bool, True, "With no key named, try the usual ones and the agent."),
            Option("totp_secret", str, None, "Base32 seed that answers prompts for a one-time code.", secret=True),
            Option("tar_compress", bool, True, "Compress transfers where a sample shows that it pays."),
            Option(
                "archive_chunk_size",
                int,
                0,
                "If set, download in parts of this many bytes.",
                check=at_least(0),
            ),
            Option("execute_command", str, None, "Run once after each connect; tasks do not inherit from it."),
            Option("proxy_command", str, None, "As OpenSSH's `ProxyCommand`."),
            Option(
                "transport",
                str,
                "auto",
                "`openssh`, `paramiko`, or `auto`: OpenSSH unless it is missing or a secret is given.",
                check=one_of("auto", "openssh", "paramiko"),
            ),
            Option("known_hosts_file", str, None, "By default, what the ssh config says.", vital=True),
            Option(
                "host_key_policy",
                str,
                None,
                "`strict`, `ignore`, or `accept-new`, which remembers a new host and refuses a changed key. "
                "By default that, unless the ssh config is stricter.",
                vital=True,
                check=one_of("accept-new", "strict", "ignore"),
            ),
        ]

    @property
    def address(self) -> str:
        return f"{self.remote_profile['hostname']}:{self.configured_root}"

    @property
    def shelf(self) -> DiskShelf:
        return _Shelf(self)

    @property
    def cache(self) -> Cache:
        return DiskCache(self, self.shelf)

    @property
    def leftovers(self) -> DiskLeftovers:
        return DiskLeftovers(self._work, self.run_path, self.get, f"{self.remote_profile['hostname']}:")

    @property
    def kept(self) -> DiskKept:
        host = f"{self.remote_profile['hostname']}:"
        return DiskKept(self._work, self.run_path, self.get, self.keep_root, self.private_folders, host)

    def _call(self, script: str, feed: Iterable[bytes] = (), patience: float = COMMAND_TIMEOUT) -> Call:
        with self._lock:
            if self._transport is None:
                self._transport = _transport(self.remote_profile)
                weakref.finalize(self, self._transport.close)
        return Call(self._transport, script, feed, patience)

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def execute(self, script: str) -> Reply:
        call = self._call(f"exec </dev/null\n{script}")
        output = b"".join(call.blocks())
        return Reply(call.status, output, call.stderr)

    def site_notes(self) -> list[str]:
        notes = super().site_notes()
        if missing := self.execute(
            'for each in tar gzip find xargs; do command -v "$each" >/dev/null || echo "$each"; done'
        ).text.split():
            raise RemoteError(f"the host has no {log.some(missing)}, which transfers need")
        if self._do("kind_of_tar").strip() == b"plain":
            notes.append(
                "tar there is neither GNU's nor BSD's: results lose the fractions of their times. "
                "If that matters, put GNU tar on PATH"
            )
        if self._takes_one_session():
            notes.append(
                "the server allows one session for each connection, so nothing else happens during a transfer. "
                "Open a master connection of your own with `ssh -MNf`, as a shell would take that session"
            )
        return notes

    def _takes_one_session(self) -> bool:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self.execute, ["sleep 0.3"] * 2))
        assert self._transport
        return self._transport.sessions.limit == 1

    def _stream(
        self, script: str, feed: Iterable[bytes] = (), patience: float = COMMAND_TIMEOUT
    ) -> Generator[bytes, None, None]:
        call = self._call(f"{library.for_files()}\n{script}", feed, patience)
        yield from call.blocks()
        if call.status:
            words = Reply(call.status, b"", call.stderr).words
            if denied := re.search(r"^(?:find|tar): .*work\.[^/]+/.*(Permission denied|name too long)", words, re.M):
                raise UnreadableError(f"on {self.address}: {denied[0]}")
            full = re.search("No space left|quota exceeded|Wrote only", words, re.I)
            advice = "\nThat disk is full: make room there and run it again" if full else ""
            raise (TryLaterError if call.status == 75 or _PASSING.search(words) else RemoteError)(
                f"on {self.address}: {words}{advice}"
            )

    def _do(self, script: str, feed: Iterable[bytes] = (), patience: float = COMMAND_TIMEOUT) -> bytes:
        return b"".join(self._stream(script, feed, patience))

    def _work(self, script: str, names: Iterable[str] = ()) -> bytes:
        return self._do(script, _nul_ended(names), 12 * COMMAND_TIMEOUT)

    def _making(self, run: Run) -> str:
        """Shell text that makes the run's folder, as a purge may have taken it, and enters it."""
        return f"mkdir -p {'-m 700 ' * self.private_folders}{self._at(run)} && cd {self._at(run)}"

    def _ask(self) -> tuple[str, int]:
        """The absolute `remote_root`, and the number of cores."""
        if self._facts is None:
            self._ask_and("")
        assert self._facts
        return self._facts

    def _ask_and(self, script: str) -> bytes:
        """Learn those, and in the same round trip run a script that has the root in `$root`."""
        reply = self._do(
            f"(set -u; root={expanding(self.configured_root or '.')}) 2>/dev/null || {{ echo unset; exit; }}\n"
            f"root={expanding(self.configured_root or '.')}\n"
            "nproc 2>/dev/null || getconf _NPROCESSORS_ONLN || echo 1\n"
            f"[[ $root == /* ]] || root=$PWD/$root; printf '%s\\0' \"$root\"\n{script}"
        )
        cores, _, rest = reply.partition(b"\n")
        if cores == b"unset":
            raise ConfigError(
                f"remote_root {self.configured_root} uses a variable that is not set on that host. "
                "Commands run there without a login shell, so write the path out"
            )
        root, _, output = rest.partition(b"\0")
        self._facts = os.fsdecode(root).rstrip("/"), int(cores)
        return output

    def run_path(self, run: Run) -> str:
        return posixpath.join(self._ask()[0] or "/", run.id)

    def cores(self) -> int:
        return self._ask()[1]

    def _at(self, run: Run) -> str:
        return quote(self.run_path(run))

    def prepare(self, run: Run, manifest: bytes) -> None:
        root = quote(self._ask()[0] or "/")
        hint = "echo 'set create_remote_root to create its parents too' >&2"
        mkdir = "mkdir -p" if self.create_remote_root else "mkdir"
        self._do(
            f"[[ -d {root} ]] || {mkdir} {root} || {{ {hint}; exit 1; }}\n"
            f"{self._making(run)} && mkdir -p {' '.join(FOLDERS)} && "
            f"take_blob ./{MANIFEST} {len(manifest)}",
            [manifest],
        )

    def siblings(self, run: Run) -> list[str]:
        if self._facts is None:  # This is a run's first question.
            return _names_in(self._ask_and(_listing_of(f'"$root"/{quote(run.id)}*')))
        return _names_in(self._do(_listing_of(f"{self._at(run)}*")))

    def names(self, run: Run, folder: str) -> list[str]:
        return _names_in(self._do(_listing_of(f"{self._at(run)}/{folder}/*")))

    def write(self, run: Run, files: Mapping[str, bytes]) -> None:
        self._unpack(run, (archive.Entry(name, len(data), [data]) for name, data in files.items()))

    def _unpack(self, run: Run, entries: Iterable[archive.Entry], then: str = "") -> None:
        zipped, stream = archive.squeeze(archive.pack(entries), self.remote_profile["tar_compress"])
        self._do(f"{self._making(run)} && tar {'-xozf' if zipped else '-xof'} - || exit\n{then}", stream)

    def read(self, run: Run, offsets: Mapping[str, int]) -> dict[str, bytes]:
        request = "".join(f"{offset} {name}\n" for name, offset in offsets.items())
        return _parse_files(self._do(f"read_files {self._at(run)}", [request.encode()]))

    def create(self, run: Run, names: Sequence[str], content: bytes) -> dict[str, bytes]:
        request = "".join(f"0 {name}\n" for name in names)
        return _parse_files(self._do(f"create_files {self._at(run)} {quote(content.decode())}", [request.encode()]))

    def peek(self, run: Run, want: Want, stream: str, offset: int) -> bytes | None:
        file = quote(f"{self.tree_path(run, want.tree)}/{want.folder}/{want.patterns[0]}")
        command = f"tail -c {f'+{offset + 1}' if offset >= 0 else -offset} {file}"
        if want.limit:
            command = f"[[ -f {file} && -r {file} ]] && {command} | head -c {want.limit}"
        reply = self.execute(command)
        return None if reply.status else reply.out

    def put(self, run: Run, parcels: Sequence[Parcel], outbox: Outbox) -> None:
        entries = [
            archive.Entry(f"{layout.tree(tree)}/{folder}".removesuffix("/.") + "/", mode=mode)
            for tree, folder, mode in outbox.folders_of(parcels)
        ]
        from_shelf = []
        for parcel in parcels:
            base = f"{layout.tree(parcel.tree)}/{parcel.folder}".removesuffix("/.")
            for file in parcel.inputs:
                if file.path.endswith("/"):
                    continue
                entry = archive.of_input(f"{base}/{file.path}", parcel.folder, file, outbox)
                if file.digest in outbox.shelved:
                    how = "mv -f" if file.digest in outbox.to_use_up else "copy"
                    from_shelf.append(_place(how, f"{layout.BLOBS}/{file.digest}", entry))
                else:
                    entries.append(entry)
        then = "".join(f"{line} || exit\nprintf .\n" for line in from_shelf)
        self._unpack(run, entries, then)

    def get(self, run: Run, wants: Sequence[Want], inbox: Inbox) -> list[list[str]]:
        bases = [f"{layout.tree(want.tree)}/{want.folder}".removesuffix("/.") for want in wants]
        starts = [
            f"{base}/{paths.fixed_part(pattern)}".removesuffix("/.")
            for base, want in zip(bases, wants, strict=True)
            for pattern in want.patterns
        ]
        logs = {f"{base}/{name}": (want, name) for base, want in zip(bases, wants, strict=True) for name in want.logs}
        there, short_logs = self._list(run, starts, logs)
        listings, targets = [], {}
        for base, want in zip(bases, wants, strict=True):
            listings.append(list(dict.fromkeys(name for each in want.patterns for name in there.select(each, base))))
            for name in listings[-1]:
                path = paths.join(want.folder, name)
                if not inbox.has(path):
                    targets[f"{base}/{name}"] = path
        logs = {name: logs[name] for name in short_logs if name not in targets}  # Another task's output, perhaps.
        if names := [name.rstrip("/") for name in (*targets, *logs)]:
            with contextlib.closing(self._download(run, _nul_ended(names))) as blocks:
                stream = archive.reader(blocks)
                taken = archive.unpack(stream, inbox, targets.get, several=True, logs=logs)
                stream.read()  # To its end, where a failure would show.
            if lacking := targets.keys() - taken:
                raise TryLaterError(f"{min(lacking)} did not come with the other results")
        return listings

    def _list(self, run: Run, starts: Iterable[str], logs: Iterable[str]) -> tuple[Listing, list[str]]:
        """All that is below the starts, and those of the logs that are to come whole. The rest wait for cleaning."""
        script = f"list_files {self._at(run)} && printf '\\0//' && list_logs {self._at(run)} {LONG_LOG}"
        listing, _, short_logs = os.fsdecode(
            self._do(script, _nul_ended([*dict.fromkeys(starts), "", *logs]))
        ).partition("\0//")
        files, _, folders = ("\0" + listing).partition("\0\0")
        names = {*filter(None, files.split("\0")), *(name + "/" for name in folders.split("\0") if name)}
        return Listing(names), short_logs.split("\0")[:-1]

    def _download(self, run: Run, names: Iterable[bytes]) -> Generator[bytes, None, None]:
        send = f"send_files {self._at(run)} {int(self.remote_profile['tar_compress'])}"
        part = self.remote_profile["archive_chunk_size"]
        if not part:
            yield from self._stream(send, names)
            return
        file = f"{self._at(run)}/outgoing"
        size = int(self._do(f"{send} >{file} && wc -c <{file}", names, 12 * COMMAND_TIMEOUT))
        for start in range(0, size, part):
            yield from self._stream(f"tail -c +{start + 1} {file} | head -c {part}")

    def remove(self, run: Run) -> None:
        script = REMOVE.format(path=self._at(run))
        if self.clean_asynchronously:
            script = f"nohup bash -c {quote(script)} </dev/null >/dev/null 2>&1 &"
        self._do(f"rm -rf {self._at(run)}/claims\n{script}", patience=12 * COMMAND_TIMEOUT)


class _Shelf(DiskShelf):
    single_from = LARGE  # So that a broken transfer need not repeat it.
    _context: SSHContext

    def root(self) -> str:
        return self._context._ask()[0]

    def stock(self, run: Run, sources: Sequence[Source], outbox: Outbox) -> None:
        draft, small = f".{os.urandom(4).hex()}", []
        for folder, file in sources:
            blocks = outbox.blocks(folder, file)
            if file.size < LARGE:
                small.append(archive.Entry(f"{layout.BLOBS}/{draft}/{file.digest}", file.size, blocks, 0o600))
                continue
            zipped, stream = archive.squeeze(blocks, self._context.remote_profile["tar_compress"])
            take = f"take_blob {quote(f'{self.path(run)}/{file.digest}')} {file.size}"
            self._context._do(f"umask 077; gzip -dc | {take}" if zipped else f"umask 077; {take}", stream)
        if small:
            self._context._unpack(run, small, f"take_blobs {layout.BLOBS}/{draft}")


def _transport(profile: Mapping[str, Any]) -> Transport:
    if (key := profile["key_filename"]) and not os.path.exists(key):
        raise MissingFileError(f"remote_profile.key_filename: {key} does not exist")
    revealed = {name: secrets.reveal(profile, name) for name in _SECRETS}
    if (seed := revealed["totp_secret"]) and not re.fullmatch(r"[A-Za-z2-7 ]+=*", seed):
        raise ConfigError("remote_profile.totp_secret is not Base32 text")
    usable = shutil.which("ssh") is not None
    if profile["transport"] == "openssh" and not usable:
        raise ConfigError("remote_profile.transport is 'openssh', but there is no ssh on PATH")
    if profile["transport"] != "paramiko" and usable and not any(revealed.values()):
        from dispatcher.contexts.ssh.openssh import OpenSSH

        return OpenSSH(profile)
    from dispatcher.contexts.ssh.paramiko_transport import Paramiko

    return Paramiko(profile)


def _listing_of(pattern: str) -> str:
    return f'shopt -s nullglob; for name in {pattern}; do echo "${{name##*/}}"; done'


def _names_in(listing: bytes) -> list[str]:
    return sorted(os.fsdecode(listing).split())


def _place(how: str, source: str, entry: archive.Entry) -> str:
    seconds, fraction = divmod(max(0, entry.mtime_ns or 0), 10**9)
    when = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09}Z"
    target = quote(entry.name)
    return f"place {quote(how)} {source} {target} {entry.mode & 0o755:03o} {when}"


def _nul_ended(names: Iterable[str]) -> list[bytes]:
    return [b"".join(os.fsencode(name) + b"\0" for name in names)]


def _parse_files(reply: bytes) -> dict[str, bytes]:
    files, position = {}, 0
    header = re.compile(rb"\x01([^\x01]+)\x01(\d+)\x01")
    while position < len(reply):
        found = header.match(reply, position)
        if found is None or (position := found.end() + int(found[2])) > len(reply):
            raise TryLaterError("a file changed while it was being read")
        files[found[1].decode()] = reply[found.end() : position]
    return files
