"""Any file name, path, label and `envs` value reaches the task unchanged."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher import Task
from tests import backends
from tests.script.test_runner import TEXT

# A backslash in a listed path is a separator; in the name of a file inside a listed folder it is not.
ANY_NAME = TEXT.map(lambda text: text.replace("/", "")[:40]).filter(
    lambda name: name not in ("", ".", "..") and not name.startswith(".dispatcher")
)
NAME = ANY_NAME.filter(lambda name: "\\" not in name and not name.endswith(":"))


@pytest.mark.parametrize("backend", backends.every(lambda each: each.name in ("shell-local", "slurm-openssh")))
@settings(max_examples=4)
@given(cases=st.lists(st.tuples(NAME, NAME, ANY_NAME, TEXT), min_size=8, max_size=8), data=st.data())
def test_names_paths_labels_and_values(site, cases, data):
    site.work = site.root / f"work{len(list(site.root.iterdir()))}"
    tasks, envs = [], {}
    for i, (folder, file, inner, value) in enumerate(cases):
        site.write(f"{i}/{folder}/a/{file}", "listed")
        site.write(f"{i}/{folder}/b/{inner}", "inner")
        envs[f"V{i}"] = "x" + value.replace("$", r"\$")
        command = f'cp -r a c; cp -r b d; printf %s "$V{i}"'
        outputs = [f"c/{file}", "d", f"logs/{file}"]
        tasks.append(
            Task(command, f"{i}/{folder}", [f"a/{file}", "b"], outputs, f"logs/{file}", task_name=data.draw(TEXT))
        )
    site.run(tasks[:1], {"envs": envs}, {"retry_count": 0})  # Alone, its label names the job.
    site.run(tasks, {"envs": envs, "group_size": 0}, {"retry_count": 0})
    for i, (folder, file, inner, value) in enumerate(cases):
        assert site.read(f"{i}/{folder}/c/{file}") == "listed"
        assert site.read(f"{i}/{folder}/d/{inner}") == "inner"
        assert (site.work / f"{i}/{folder}/logs/{file}").read_bytes().decode() == "x" + value
