"""`for_each`: a task for each row of a table, a list or a grid."""

import json

import jsonschema
import pytest

from dispatcher import ConfigError, Submission, Task
from tests.pipelines.study import HOLDINGS, ran_since


def file_with(lab, *entries):
    return lab.file([], task_list=list(entries))


def loaded(lab, **entry):
    return Submission.submission_from_json(file_with(lab, entry)).belonging_tasks


def run(lab, *entries):
    submission = Submission.submission_from_json(file_with(lab, *entries))
    submission.run_submission(check_interval=lab.check_interval)
    submission.machine.close()
    return ran_since(lab)


@HOLDINGS
@pytest.mark.parametrize("outputs", [["out"], ["*"], []], ids=["named", "star", "none"])
def test_editing_a_row_repeats_one_task_and_sorting_the_rows_repeats_none(held, outputs):
    command = f"{held.note('{id}')}; echo {{text}} >>out"
    entry = {"for_each": "s.csv", "task_work_path": "{id}", "command": command, "backward_files": outputs}
    for table, ran in (
        ("id,text,remark\n007,it's $HOME,\nb,two,\n", ["007", "b"]),
        ("id,text,remark\nb,two,fine\n007,it's $HOME,\n", []),
        ("id,text,remark\nb,three,fine\n007,it's $HOME,\n", ["b"]),
    ):
        (held.root / "s.csv").write_text(table)
        assert run(held, entry) == ran
    assert (held.read("007/out"), held.read("b/out")) == ("it's $HOME\n", "three\n")
    assert held.record.tasks()[0].params == {"id": "b", "text": "three", "remark": "fine"}
    (held.work / "b/out").unlink()
    assert run(held, entry) == ["b"]


@HOLDINGS
def test_rows_may_share_a_folder_that_holds_their_table(held):
    entry = {
        "for_each": "s.csv",
        "task_work_path": ".",
        "command": f"{held.note('{s}')}; echo said {{s}}; cat {{s}}.in >{{s}}.out",
    }
    entry.update(forward_files=["{s}.in"], backward_files=["{s}.out"])
    for name in "abc":
        held.write(f"{name}.in", name)
    for table, ran in (("s\na\nb\n", ["a", "b"]), ("s\nc\nb\na\n", ["c"])):
        held.write("s.csv", table)
        assert run(held, entry) == ran
    assert [task.name for task in held.record.tasks()] == ["c", "b", "a"]
    assert b"".join(held.record.logs("b")) == b"said b\n"


def test_a_grid_is_a_product_that_feeds_a_pipeline(lab):
    relax = {"for_each": [{"alloy": "Cu"}, {"alloy": "Ni"}], "task_work_path": "{alloy}/relax"}
    relax.update(command="echo {alloy} >data", backward_files=["data"])
    md = {"for_each": {"alloy": ["Cu", "Ni"], "T": [300, 600], "hot": True}, "task_work_path": "{alloy}/T{T}"}
    md.update(command="x={hot}; awk '{print $1, {T}, \"'${x}'\"}' ../relax/data >e", backward_files=["e"])
    md.update(forward_files=["../relax/data"])
    fit = {"task_work_path": "fit", "command": "cat ../*/T*/e >all", "forward_files": ["../*/T*/e"]}
    run(lab, relax, md, fit)
    assert lab.read("fit/all") == "Cu 300 true\nCu 600 true\nNi 300 true\nNi 600 true\n"
    jsonschema.validate(json.loads((lab.root / "submission.json").read_text()), Submission.json_schema())


def test_without_a_folder_each_row_gets_one_by_its_values(lab):
    rows = [{"s": "a", "T": 1.5, "remark": "x"}, {"s": "a b", "T": 2}, {"s": "a/b", "T": 2}]
    folders = [task.task_work_path for task in loaded(lab, for_each=rows, command="run {s} {T}")]
    assert folders[0] == "a_1.5" and len(set(folders)) == 3 and all(each.startswith("a-b_2-") for each in folders[1:])


def test_numbers_are_filled_and_text_may_be_formatted_as_one(lab):
    entry = {"command": "run {n:03} {x:.1f}", "task_work_path": "t{n}", "cpus": "{n}", "expected_time": "{time}"}
    (task,) = loaded(lab, for_each=[{"n": "2", "x": "0.26", "time": "1h"}], **entry)
    assert (task.command, task.cpus, task.expected_time) == ("run 002 0.3", "2", "1h")


def test_a_value_is_no_pattern(lab):
    lab.write("t/*.in", "star")
    lab.write("t/other.in", "other")
    entry = {"for_each": [{"s": "*"}], "task_work_path": "t", "command": "cat -- *.in >{s}.out"}
    run(lab, {**entry, "forward_files": ["{s}.in"], "backward_files": ["{s}.out"]})
    assert lab.read("t/*.out") == "star"


@pytest.mark.parametrize(
    "command",
    [
        "awk '{print}' in; awk '/x/{next}{print $1}' in",
        "echo ${x} ${point} {a,b} {1..3}; { true; }; find . -exec ls {} +",
        "sed 's/{TEMP}/1/; s/{{NAME}}/2/' in; jq '{name}' in",
        "ls | xargs -I{f} cp {f} to; curl -w '%{http_code}'",
        "cat <<END\n{anything}\nEND",
    ],
)
def test_the_shells_own_braces_are_left_alone(lab, command):
    assert loaded(lab, for_each=[{"point": 1, "next": 2}], command=command)[0].command == command


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"for_each": [{"temp": 1}], "command": "run {temperature}"}, r"row 1: \{temperature\} has no value"),
        ({"for_each": [{"T": 1}], "command": 'run "{t}"'}, "did you mean 'T'"),
        ({"for_each": [{"x": "*"}], "command": "bash -c 'echo {x}'"}, "text for another shell"),
        ({"for_each": [{"T": None}]}, "must be text or a number, and one is null"),
        ({"for_each": {"T": []}}, "a list is empty"),
        ({"for_each": 3}, "expected a table's path"),
        ({"for_each": "absent.csv"}, r"there is no table .*absent\.csv or .*work/absent\.csv"),
        (
            {"for_each": {key: list(range(1000)) for key in "abc"}},
            "make 1,000,000,000 tasks, and the limit .* 1,000,000",
        ),
        ({"for_each": {"T": [1, 1]}}, "T=1 and T=1 would share the folder 1 and the command"),
        ({"for_each": [{"f": "../../x"}], "task_work_path": "t", "forward_files": ["{f}"]}, "leaves the work dir"),
        ({"for_each": [{"f": "../x"}], "task_work_path": "t", "backward_files": ["{f}"]}, "leaves the work dir"),
        ({"for_each": [{"s": 1}], "task_work_path": "{s}/*"}, "it is no pattern"),
        ({"for_each": [{"s": 1}], "foward_files": []}, "did you mean 'forward_files'"),
        ({"task_work_path": "{sample}"}, r"nothing fills \{sample\}"),
    ],
)
def test_bad_input_is_refused(lab, entry, words):
    with pytest.raises(ConfigError, match=words):
        loaded(lab, **{"command": "true", **entry})


def test_a_table_in_two_places_is_refused(lab):
    for folder in (lab.root, lab.work):
        (folder / "s.csv").write_text("s\na\n")
    with pytest.raises(ConfigError, match=r"s\.csv may be .* or .*work/s\.csv"):
        loaded(lab, for_each="s.csv", command="true")


@pytest.mark.parametrize("line", ["task_work_path: {s}", "task_work_path: {s}/run", "forward_files: [{s}.fq]"])
def test_a_placeholder_that_yaml_takes_for_its_own_is_explained(tmp_path, line):
    (tmp_path / "s.yaml").write_text(f"work_base: .\ntask_list:\n- for_each: [{{s: 1}}]\n  command: ls\n  {line}\n")
    with pytest.raises(ConfigError, match=r"placeholder.*quotes"):
        Submission.submission_from_json(tmp_path / "s.yaml")


def test_task_map_takes_a_grid():
    tasks = Task.map("run {a} {b}", {"a": range(2), "b": ["x", "y"]})
    assert [task.task_work_path for task in tasks] == ["0_x", "0_y", "1_x", "1_y"]
