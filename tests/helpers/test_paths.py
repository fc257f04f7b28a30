"""File patterns."""

import itertools

import pytest

from dispatcher.helpers import paths

FILES = ["a.dat", "b.txt", ".hidden", "[a].dat", "d/a.dat", "d/.h/a.dat", "d/e/b.dat", "d/e/f/a.txt", "dd/-.dat"]
PARTS = ["*", "**", "?", "d", "d*", "e", "*.dat", "[ab].*", "[!a]*", "[a-c].dat", ".*", "[a].dat", "a.dat"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return str(root)


def test_a_pattern_means_the_same_on_a_disk_and_in_a_listing(tree):
    listing = [name for name, _ in paths.expand(tree, ".")]
    for pattern in ("/".join(parts) for length in (1, 2, 3) for parts in itertools.product(PARTS, repeat=length)):
        on_disk = {name for name, _ in paths.expand(tree, pattern) if not name.endswith("/")}
        assert {name for name in paths.select(pattern, listing) if not name.endswith("/")} == on_disk, pattern
