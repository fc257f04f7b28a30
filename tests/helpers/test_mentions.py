"""What a command's words say about files."""

import pytest

from dispatcher.helpers.mentions import mentions_in


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("bash sim.sh >out", "sim.sh"),
        ("./run -n 4", "./run"),
        ("lmp -in=in.melt", "in.melt"),
        ("sort <'my list'", "my list"),
        ('x="$(sh ../helper)"; echo $x', "../helper"),
        ("bash -c 'python3 fit.py && echo done'", "fit.py"),
        ("if true; then cp template here; fi", "template"),
    ],
)
def test_a_file_that_it_may_read_is_found(command, word):
    assert word in mentions_in((command,)).read


@pytest.mark.parametrize("command", ["sim >x", "sim 2>>x", "sim | tee x", "cp a x", "sim -o x", "sim --output=x"])
def test_a_file_that_it_writes_is_not_one_that_it_reads(command):
    found = mentions_in((command,))
    assert ("x" in found.read, "x" in found.written) == (False, True)


def test_appending_is_told_from_writing():
    assert mentions_in(("a >>one; b >two", "c | tee -a three")).appended == {"one", "three"}
