"""`--commands` and `--each`."""

import json
import re
import subprocess

import pytest

from dispatcher import ConfigError
from dispatcher.loading.addresses import machine_of
from tests.pipelines.study import ran_since
from tests.support import services
from tests.support.manual import ROOT, Reader
from tests.test_how_tos import ssh_that_knows_my_cluster

HOLDINGS = pytest.mark.parametrize("holding", ["in-place", "copied", "ssh"])


def dispatcher(lab, command, *words, status=0, **more):
    """In the work dir."""
    (lab.root / "machine.json").write_text(json.dumps({"retry_count": 0, **lab.machine}))
    options = ["--machine", lab.root / "machine.json", *["--check-interval", 0.2] * (command == "run")]
    done = subprocess.run(lab.command(command, *options, *words), cwd=lab.work, capture_output=True, text=True, **more)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def line(lab, name):
    return f"{lab.note(name)}; echo said {name}; bash tools/sim.sh {name}.in >results/{name}; touch {name}.$((1))"


def with_inputs(lab, names):
    lab.write("tools/sim.sh", 'cat "$1"')
    (lab.work / "results").mkdir()
    for name in names:
        lab.write(f"{name}.in", name)


@HOLDINGS
def test_each_line_runs_once_and_an_added_line_runs_alone(held):
    with_inputs(held, "abc")
    lines = ["# a comment", line(held, "a"), "", f"  {line(held, 'b')}\r"]
    for text, ran in ((lines, ["a", "b"]), (lines, []), ([line(held, "c"), *lines[::-1]], ["c"])):
        held.write("commands.txt", "\n".join(text))
        dispatcher(held, "run", "--commands", "commands.txt")
        assert ran_since(held) == ran
    assert [held.read(f"results/{name}") + held.read(f"{name}.1") for name in "abc"] == ["a", "b", "c"]
    logs = {held.read(f"logs/{task.name}.log") for task in held.record.tasks()}
    assert logs == {"said a\n", "said b\n", "said c\n"}
    (held.work / "results/b").unlink()
    dispatcher(held, "run", "--commands", "commands.txt")
    assert (ran_since(held), held.read("results/b")) == (["b"], "b")
    held.write("a.in", "edited")
    dispatcher(held, "run", "--commands", "commands.txt")
    assert (ran_since(held), held.read("results/a")) == (["a"], "edited")


def run_lines(lab, *lines, words=(), status=0):
    return dispatcher(lab, "run", "--commands", "-", *words, input="\n".join(lines), status=status)


LOCAL = pytest.mark.parametrize("holding", ["in-place", "copied"])


@LOCAL
def test_a_new_file_under_a_pattern_or_folder_that_a_line_names_repeats_it(held):
    lines = ["cat in/*.txt >all", "ls data >listing"]
    for name, texts in (("a", ("a", "a\n")), ("b", ("ab", "a\nb\n"))):
        held.write(f"in/{name}.txt", name), held.write(f"data/{name}")
        run_lines(held, *lines)
        assert (held.read("all"), held.read("listing")) == texts


@LOCAL
def test_a_line_comes_after_the_one_whose_output_it_reads(held):
    lines = ["sleep 0.3; sort -r a >b", "sleep 0.2; cp b c.txt", "cat *.txt | head -1 >z"]
    for text in ("1\n3\n", "5\n1\n"):
        held.write("a", text)
        run_lines(held, *lines)
        assert held.read("z") == max(text.split()) + "\n"
    assert "3 skipped" in run_lines(held, *lines)


@LOCAL
def test_lines_that_rewrite_use_up_or_replace_files(held):
    for name in ("edited", "a", "b", "mine", "c", "d/in", "e/in"):
        held.write(name, "x")
    lines = ["sed -i s/x/xx/ edited", "gzip a", "gzip b", "echo new >mine", "dd if=c of=copy"]
    lines += ["cd d && cat in >out", "cd e && cat in >out"]
    run_lines(held, *lines)
    assert "7 skipped" in run_lines(held, *lines)
    assert [each.read_text() for each in held.work.glob(".dispatcher/superseded/*/mine")] == ["x"]
    held.write("c", "y"), held.write("e/in", "y")
    assert "5 skipped" in run_lines(held, *lines)
    run_lines(held, *lines, words=["--only", "sed*", "--rerun"])
    assert [held.read(name) for name in ("edited", "copy", "d/out", "e/out")] == ["xx", "y", "x", "y"]


@LOCAL
def test_lines_that_write_to_one_file_are_refused_unless_they_add_to_it_in_place(held, holding):
    for lines in (["echo 1 >r", "echo 2 >r"], ["echo 1 >r", "echo 2 >>r"], ["echo 1 >r", "sed -i s/1/2/ r"]):
        assert "both write to r" in run_lines(held, *lines, status=2)
    held.write("all", "head\n")
    for _ in range(2):
        run_lines(held, "echo 1 >>all", "echo 2 >>all", status=2 * (holding == "copied"))
    assert sorted(held.read("all").split()) == ["1", "2"] * (holding == "in-place") + ["head"]


def test_lines_from_a_pipe_resume_after_a_failure_and_a_change_of_machine(lab):
    with_inputs(lab, "ab")
    text = f"{line(lab, 'a')}\n{line(lab, 'b')}; \\\n  cat absent\n"
    lab.write("list", text)
    copies, lab.machine = lab.machine, {"batch_type": "Shell", "context_type": "LazyLocal"}
    assert "No such file" in dispatcher(lab, "run", "--commands", "-", input=text, status=1)
    lab.write("absent")
    lab.machine = copies
    lab.write("list", text := f"{text}{lab.note('c')}\n")
    dispatcher(lab, "run", "--commands", "-", input=text)
    assert lab.ran() == {"a": 1, "b": 2, "c": 1}


def test_lines_get_readable_names_that_depend_on_no_other_line(lazy):
    def names(*lines):
        return [
            each["name"]
            for each in json.loads(dispatcher(lazy, "plan", "--json", "--commands", "-", input="\n".join(lines)))[
                "tasks"
            ]
        ]

    first, second, twin = names("sim -T 300 | a", "sim -T 300 a", "sim -T 300 | a")
    assert first.startswith("sim-T-300-a-") and second != first and twin == f"{first}-2"
    assert names("sim -T 300 a") == [second]


@HOLDINGS
def test_each_folder_runs_once_and_an_edit_repeats_that_one(held):
    held.write("run.sh", f"{held.note('$1')}; cat .hidden in >>out; mkdir made; touch made/$1")
    for name in ("c1", "c2", "other"):
        held.write(f"{name}/in", name)
        held.write(f"{name}/.hidden", ".")
    for text, ran in (("c2", ["c1", "c2"]), ("c2", []), ("edited", ["c2"])):
        held.write("c2/in", text)
        dispatcher(held, "run", "--each", "c*", "--", "bash", "../run.sh", "{name}")
        assert (ran_since(held), held.read("c2/out"), held.read("c1/made/c1")) == (ran, f".{text}", "")


@pytest.mark.parametrize("words", [["--commands", "list"], ["--each", "c*", "--", "cat in ../shared >out"]])
def test_the_printed_file_stands_for_the_same_tasks(lab, words):
    for name in ("c1/in", "c2/in", "shared"):
        lab.write(name, name)
    lab.write("list", "echo {a} >out\n")
    flags = ["--send", "shared", "--walltime", "1h", "-j", "3"]
    printed = dispatcher(lab, "plan", "--print", *flags, *words)
    assert json.loads(printed)["resources"] == {"pool": True, "walltime": "1h", "max_jobs": 3}
    assert not (lab.work / ".dispatcher").exists()
    dispatcher(lab, "run", *flags, *words)
    (lab.root / "printed.json").write_text(printed)
    plan = subprocess.check_output(lab.command("plan", "../printed.json"), cwd=lab.work, text=True)
    assert "kept; 0 jobs" in plan and "to run" not in plan


def test_addresses():
    assert machine_of("pbs") == {"batch_type": "pbs", "context_type": "LazyLocalContext"}
    found = machine_of("slurm://MyAlias/~/runs")
    assert (found["remote_root"], found["remote_profile"]) == ("~/runs", {"hostname": "MyAlias"})
    for word, words in (("slurm://host", "give the machine as"), ("slurm://me:secret@host/a", "others can read")):
        with pytest.raises(ConfigError, match=words) as caught:
            machine_of(word)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give one submission FILE"),
        (["--commands", "empty", "more"], "give one submission FILE"),
        (["--commands", "empty"], "empty has no commands"),
        (["--each", "c*"], "--each needs a command"),
        (["--each", "x*", "--", "ls"], "matches no folder"),
        (["--each", "c1", "c2", "--", "ls"], "Put the pattern after --each in quotes"),
        (["--each", "c*", "--cpus", "many", "--", "ls"], "--cpus: expected a whole number"),
    ],
)
def test_bad_input_is_refused(lab, words, message):
    for name in ("c1/in", "c2/in", "empty"):
        lab.write(name, "# nothing\n")
    assert message in dispatcher(lab, "run", *words, status=2)


def test_the_readmes_first_example_runs_on_a_cluster(tmp_path):
    services.cluster()
    example = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    install, *lines = example.splitlines()
    assert install.startswith("pip install") and len(lines) <= 4
    for name in ("case1", "case2"):
        (tmp_path / "cases" / name).mkdir(parents=True)
        (tmp_path / "cases" / name / "run.sh").write_text("echo energy=$SLURM_CPUS_ON_NODE; echo >result")
    reader = Reader(tmp_path, ssh_that_knows_my_cluster(tmp_path / "programs"))
    done = reader.shell("set -e; " + "\n".join(lines).replace("me@", "").replace("/scratch/me", "/~/dispatcher"))
    assert done.returncode == 0 and re.search(r"case2 +done +4\n", done.stdout), done.stdout
    assert "case1/result is current" in done.stdout
