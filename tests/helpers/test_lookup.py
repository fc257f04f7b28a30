"""Each index gives what trying every pattern on every name gives."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher.engine.rules import overlap
from dispatcher.helpers import lookup, paths
from dispatcher.model import TaskSpec

WORDS = ["a", "ab", "ab1", "b.x", ".ab", "a[1]"]
WILD = ["*", "a*", "ab?", "*.x", "**", "a[b1]*", ".a*", "a[1]", "*b", "*b1", "?b", "*]", "[ab]b", "*[1", "**b"]
names = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("/".join)
listings = st.sets(names | names.map(lambda name: name + "/"), max_size=12)
patterns = st.just(".") | st.lists(st.sampled_from(WORDS + WILD), min_size=1, max_size=3).map("/".join)
folders = st.sampled_from([".", "a", "ab", "a/ab"])


@given(listings, patterns, folders)
def test_a_listing_selects_what_the_plain_way_does(listing, pattern, folder):
    prefix = paths.join(folder, "")
    inside = sorted(name.removeprefix(prefix) for name in listing if name.startswith(prefix) and name != prefix)
    index = lookup.Listing(listing)
    assert index.select(pattern, folder) == index.select(pattern, folder) == paths.select(pattern, inside)


@given(st.sets(st.tuples(folders, patterns), max_size=12), names)
def test_patterns_cover_what_the_plain_way_does(pairs, path):
    expected = {
        (folder, pattern)
        for folder, pattern in pairs
        if path.startswith(prefix := paths.join(folder, "")) and paths.covers([pattern], path.removeprefix(prefix))
    }
    assert set(lookup.Patterns(pairs).covering(path)) == expected


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for folder in (root, root / "a", root / "a[1]", root / "a/a"):
        folder.mkdir(exist_ok=True)
        for name in ("ab", "ab1", "b.x", ".ab"):
            (folder / name).touch()
    return str(root)


@given(pattern=patterns)
def test_a_globber_finds_what_glob_does(tree, pattern):
    globber, expected = lookup.Globber(), dict(paths.expand(tree, pattern)).keys()
    with mock.patch.object(lookup, "_LARGE_FOLDER", 1):
        for _ in range(2):
            assert dict(paths.expand(tree, pattern, globber=globber)).keys() == expected


def spec_writing(pattern):
    return TaskSpec(".", ("true",), (), (pattern,), None, None, None)


@given(st.sets(patterns, max_size=25), patterns)
def test_many_writers_overlap_as_each_does_alone(others, pattern):
    spec = spec_writing(pattern)
    expected = {each for each in others if list(overlap.Writers([(spec_writing(each), each)]).overlapping(spec))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_FEW", 1)
        assert set(overlap.Writers((spec_writing(each), each) for each in others).overlapping(spec)) == expected
