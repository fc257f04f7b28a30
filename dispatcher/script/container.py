"""The lines of a script that make its tasks run in `resources.container`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from dispatcher.helpers.digests import fingerprint
from dispatcher.resources import Resources
from dispatcher.script import environment, layout, library
from dispatcher.script.words import expanding, quote, split, variables_in

_URI = re.compile(r"[a-z][a-z0-9-]*://|(docker|oci)-(archive|daemon):|oci:")
_GPU_OPTIONS = {"--nv", "--nvccli", "--rocm"}
# An image has its own, so `$PATH` in their values means the image's.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_GPU_LIBRARIES = "/.singularity.d/libs"  # Where --nv and --rocm put the node's.


def image_and_options(resources: Resources) -> tuple[str, list[str]]:
    given = resources.container
    assert given
    if isinstance(given, str):
        return given, []
    return given["image"], [word for entry in given["options"] for word in split(entry, "container.options")]


def is_in_the_work_dir(resources: Resources) -> bool:
    image, _ = image_and_options(resources)
    return not (_URI.match(image) or image.startswith(("/", "~", "$")))


def lines(resources: Resources, binds: Sequence[str] = (), reruns: int = 0) -> Iterator[str]:
    """They follow the set-up. `binds` are the folders that tasks need besides their tree."""
    if not resources.container:
        return
    image, options = image_and_options(resources)
    yield f"_dp_strict_functions={quote(library.load('strict.sh')) if environment.is_strict(resources) else ''}"
    yield f"_dp_image={expanding(image)}"
    yield f"_dp_image_file={_pulled_file(image, resources, reruns) if _URI.match(image) else ''}"
    yield "_dp_options=()"
    for word in options:
        yield f'_dp_word={expanding(word)}; _dp_options+=("$_dp_word")'
    yield f"_dp_has_gpus={int(resources.gpu_per_node > 0 and _GPU_OPTIONS.isdisjoint(options))}"
    yield f"_dp_binds=({' '.join(map(quote, binds))})"
    yield from _variables(resources)
    yield "_dp_open_container"


def _pulled_file(uri: str, resources: Resources, reruns: int) -> str:
    """A tag may have moved by the time of a rerun, and a variable in the URI is as the set-up leaves it."""
    setup = list(environment.setup(resources)) if variables_in(uri) else []
    return layout.image(fingerprint([uri, setup, reruns], 12))


def _variables(resources: Resources) -> Iterator[str]:
    passed, inside = list(resources.envs), []
    for name, value in resources.envs.items():
        if name in _SEARCH_PATHS:
            for each in value if isinstance(value, list) else [value]:
                passed += variables_in(str(each))
                inside.append(f"{name}={expanding(str(each))}; export {name}")
    if "LD_LIBRARY_PATH" in resources.envs:
        inside.append(f"LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{_GPU_LIBRARIES}")
    yield f"_dp_passed=({' '.join(name for name in dict.fromkeys(passed) if name not in _SEARCH_PATHS)})"
    yield f"_dp_search_paths={quote('; '.join(inside))}"
