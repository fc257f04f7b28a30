"""What is packed to save memory reads back as it was given."""

from hypothesis import given
from hypothesis import strategies as st

from dispatcher.model import TaskSpec
from dispatcher.record.attempts import Attempt, Attempts
from dispatcher.record.rare import USUAL
from dispatcher.record.state import TaskState
from dispatcher.script.layout import TaskEnd

TIMES = st.floats(0, 4e9)
COUNTS = st.sampled_from([0, 1, 7, -1, 1 << 40])
ENDED = st.builds(
    Attempt,
    TIMES,
    TIMES,
    st.sampled_from([TaskEnd.OK, TaskEnd.OK, TaskEnd.EXIT, TaskEnd.KEPT]),
    code=st.sampled_from([0, 0, 3]),
    step=COUNTS,
    detail=st.sampled_from(["", "", "out"]),
    output_count=COUNTS,
    saved=st.booleans(),
    words=st.none(),
)
NUMBERS = st.sampled_from([-1, 0, 1, 2, 300, 10_000_000])


def a_task():
    return TaskState("tree.key", TaskSpec("t", ("true",), (), (), None, None, None))


@given(st.lists(st.tuples(NUMBERS, ENDED | TIMES.map(Attempt))))
def test_attempts_behave_as_a_dict(changes):
    packed, plain = Attempts(), {}
    for number, attempt in changes:
        packed[number] = plain[number] = attempt
    assert (dict(packed), len(packed), bool(packed)) == (plain, len(plain), bool(plain))
    assert packed.get(5) is packed.get(-2) is packed.get(301) is None


def test_files_keep_any_name_and_time():
    task, files = a_task(), (("caf\udce9\n", 1_800_000_000_123_456_789), ("folder/", 0), ("old", -5))
    task.files = files
    assert task.files == files


def test_a_rare_value_is_one_tasks_alone_and_takes_no_room_once_it_is_gone():
    one, other = a_task(), a_task()
    one.retries_spent, one.stderr = 2, "oops"
    assert (one.retries_spent, one.stderr, other.retries_spent, other.stderr) == (2, "oops", 0, "")
    one.retries_spent, one.stderr = 0, ""
    assert one.rare is other.rare is USUAL
