"""Running `arena`, and the `arena-kubectl` that comes with it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dispatcher.contexts.base import Context, Reply, ShellContext
from dispatcher.contexts.bash import run_bash
from dispatcher.errors import RemoteError, UnknownOutcomeError
from dispatcher.machines.arena import replies
from dispatcher.script.words import expanding, quote


class Programs:
    """They run where the context runs commands; with an object store, here."""

    def __init__(self, context: Context, commands: Mapping[str, str | None]) -> None:
        self._context, self._commands = context, commands
        self._has_been_let_in = False

    def arena(self, role: str, namespace: str, words: Sequence[str]) -> Reply:
        reply = self._run(self._commands[role] or "arena", "--config", namespace, words)
        if not reply.status:
            self._has_been_let_in = True
        elif message := replies.of_credentials(words[0], reply):
            raise (UnknownOutcomeError if self._has_been_let_in else RemoteError)(message)
        return reply

    def kubectl(self, namespace: str, words: Sequence[str], stdin: str = "") -> Reply:
        """A site's wrapper may hide it or its credentials, so callers must be able to do without."""
        status = self._commands["status"] or ""
        program = f"{status}-kubectl" if re.fullmatch(r"\S*/arena", status) else "arena-kubectl"
        if stdin:
            program = f"printf %s {quote(stdin)} | {program}"
        return self._run(program, "--kubeconfig", namespace, words)

    def _run(self, program: str, config_flag: str, namespace: str, words: Sequence[str]) -> Reply:
        command = [program, *map(quote, words)]
        if namespace:
            command.append(quote(f"--namespace={namespace}"))
        if kubeconfig := self._context.remote_profile["kubeconfig"]:
            command += [config_flag, expanding(kubeconfig)]
        execute = self._context.execute if isinstance(self._context, ShellContext) else run_bash
        return execute(" ".join(command))
