"""The set-up: the lines of a script that prepare the tasks' environment."""

from __future__ import annotations

from collections.abc import Iterator

from dispatcher.helpers import log
from dispatcher.resources import Resources
from dispatcher.script import strict
from dispatcher.script.words import expanding, has_substitution, quote, split

_EXPORTED = ("number_node", "cpu_per_node", "gpu_per_node", "queue_name", "group_size")


def setup(resources: Resources) -> Iterator[str]:
    """These lines stand outside any function, as `source` needs."""
    if resources.module_purge:
        yield "_dp_module purge"
    for verb, key in (("unload", "module_unload_list"), ("load", "module_list")):
        for entry in getattr(resources, key):
            if names := split(entry, key):
                yield f"_dp_module {verb} {' '.join(map(quote, names))}"
    for entry in resources.source_list:
        yield from _source(entry)
    for key in _EXPORTED:
        yield f"export DPDISPATCHER_{key.upper()}={quote(str(getattr(resources, key)))}"
    if resources.container:
        yield "_dp_node_path=$PATH"
    for name, value in resources.envs.items():
        for each in value if isinstance(value, list) else [value]:
            yield f"{name}={expanding(str(each))}; export {name}"
    if resources.prepend_script:
        yield f'_dp_text={script(resources.prepend_script, resources)}; eval "$_dp_text"; _dp_prepended $?'


def is_strict(resources: Resources) -> bool:
    return resources.strategy["strict_shell"] is not False


def script(lines: list[str], resources: Resources) -> str:
    """Lines of the user's shell text as one word, for `eval`."""
    text = "\n".join(line.replace("\r\n", "\n").rstrip("\r") for line in lines)
    return quote(strict.lines(text) if is_strict(resources) else text)


def step(command: str, resources: Resources) -> str:
    """The same for a task's command."""
    return quote(strict.command(command) if is_strict(resources) else command)


def _source(entry: str) -> Iterator[str]:
    words = split(entry, "source_list")
    if len(words) > 1 and words[0] in ("source", "."):
        words = words[1:]
    if not words:
        return
    yield " ".join(f"_dp_word{i}={expanding(word)}" for i, word in enumerate(words))
    arguments = " ".join(f'"$_dp_word{i}"' for i in range(len(words)))
    if words[:2] != ["conda", "activate"]:  # A common slip, with only one possible meaning.
        yield '_dp_need "$_dp_word0"'
        arguments = f"source {arguments}"
    # A file's status is that of its last line, which is often a test. That of an `activate` means something.
    activates = words[:2] == ["conda", "activate"] or words[0].rpartition("/")[2] == "activate"
    yield f"{arguments} || {'_dp_not_activated' if activates else '_dp_warn'} $? {quote(entry)}"


def check(resources: Resources) -> None:
    """Raise for what cannot be rendered, and warn of what will not do what it seems to."""
    list(setup(resources))
    texts = {f"envs.{name}": str(value) for name, value in resources.envs.items()}
    texts["source_list"] = " ".join(resources.source_list)
    for key, text in texts.items():
        if has_substitution(text):
            log.warn(f"resources.{key}: $(...) and backquotes stay text here; run commands in prepend_script")
