"""A command fails when a part of it fails, and otherwise does just what it would do by hand."""

import subprocess
import sys

import pytest

from dispatcher.script import library, strict, syntax

ORDINARY = [
    "seq 1000000 | head -n 1",
    "if seq 1000000 | grep -q 5; then echo found; else echo absent; fi",
    "seq 1000000 | grep -q 5 && echo found; seq 1000000 | grep -q 5 || echo absent",
    "! yes | grep -q y; echo $?",
    'first=$(yes | cat | head -n 1); echo "$first" "$(yes \'a|b\' | head -n 1)" `yes | head -n 1`',
    'echo "`yes | head -n 1`" ${none:-$(yes | head -n 1)} $((1 | 2))',
    'big=$(seq 100000); if echo "$big" | grep -q 1; then echo found; fi',
    "while :; do echo y; done | head -n 1; { yes; } | head -n 1; (yes) | head -n 1",
    "for ((i = 0; i < 2; i++)); do yes $i | head -n 1; done | cat; for source in a b; do echo $source; done",
    "first() { yes $1 | head -n 1; }; function second { first b; }; third () ( first c ); first a; second; third",
    "f(){ yes | head -n 1; }; export -f f; bash -c f",
    "case x in a | x) yes | head -n 1 ;; (b) echo no ;; esac | cat",
    "[[ ab =~ ^(a|c)b$ ]] && yes | head -n 1; list=(a 'b|c'); echo ${list[1]} | cat",
    "cat <<END | head -n 1; echo after\nit's | $(echo here)\nEND\nyes | head -n 1",
    "cat <<-'END' >file\n\ta | b\n\tEND\ncat file # don't | this",
    "yes 2>&1 |\n  head -n 1 >|file; cat <(yes | head -n 1) file; yes |& head -n 1",
    "sleep 1 & jobs -r | wc -l; kill $!",
    "echo 'false; false | cat; yes | grep -q y && echo inside' >lib; source ./lib; . ./lib >file; cat file",
    "[ -e nothing ] && echo never\nif grep -q nothing /dev/null; then echo never; fi\necho end",
    "false | cat || true; false || :; set +e; false; echo end",
    "time -p yes 2>/dev/null | head -n 1; echo a\\|b $'c\\'|' | cat",
    'sh -c "exit 7" || echo "exit=$?" | cat; echo hello; echo $_ | cat',
    'sh -c "exit 7" | cat; echo "${PIPESTATUS[0]}" | cat; false | cat; if [ "${PIPESTATUS[0]}" = 1 ]; then echo no; fi',
    'c="seq 1000000 | grep -q 5"; if eval "$c"; then echo found; fi; eval "yes | head -n 1"; echo end',
    "echo 'has() { seq 1000000 | grep -q 5; }' >lib; . ./lib; has; if has; then echo found; fi",
    "trap 'yes | head -n 1' EXIT; trap 'echo error' ERR; yes | head -n 1",
    "seq 100000 >f; find . -name f -exec cat {} + | head -n 1; if echo f | xargs cat | grep -q 5; then echo found; fi",
    "sim() { echo partial >out; seq 1000000; echo final >out; }; sim | head -n 1; cat out",
    ": >out; for i in 1 2 3; do echo $i >>out; seq 100000; done | grep -m1 5; cat out",
    "cat <(false; echo rest) <(grep nothing /dev/null); echo $(false; echo rest)",
    "f() { echo a | cat; false | cat; }; declare -f f >lib; bash -c '. ./lib; f'; echo $?",
    "sleep 30 | sleep 30 & kill $!; kill %1; echo end",
    "set -u; IFS=,; (echo a | cat) & wait; (false || true; echo b) & wait $!",
    f"{sys.executable} -c 'while True: print(1)' | head -n 1; echo end",
]
FAILING = {
    "bash -c 'exit 3' | cat; echo end": 3,
    "bash -c 'kill -SEGV $$' | cat | cat": 139,
    "bash -c 'exit 3'\necho end": 3,
    "false | true": 1,
    "{ bash -c 'exit 3'; echo more; } | cat": 3,
    "value=$(bash -c 'exit 3' | tail -n 1); echo end": 3,
    "f() { bash -c 'exit 3'; echo more; }; f": 3,
    "for i in 1 2; do bash -c 'exit 3'; done; echo end": 3,
    "cd nowhere; echo end": 1,
    "source ./nothing; echo end": 1,
    "echo : >lib; source ./lib; bash -c 'exit 3' | cat": 3,
    "{ seq 1000000; bash -c 'exit 3'; } | head -n 0": 3,
    "(bash -c 'exit 3'; echo more) & wait": 3,
    "bash -c 'exit 3' | cat & wait $!; echo end": 3,
    "bash -c 'echo Broken pipe >&2; exit 3' | tee out": 3,
    f"{sys.executable} -c 'while True: print(1)' | head -n 0; bash -c 'exit 3' | head": 3,
    "yes | bash -c 'exit 3'; echo end": 3,
    "bash -c 'exit 3' | cat || exit 9": 9,
}


def run(text, folder, shell="bash"):
    with open(folder / "err", "w") as err:
        done = subprocess.run([shell, "-c", text], cwd=folder, stdout=subprocess.PIPE, stderr=err, text=True)
    return done.returncode, done.stdout


def strictly(text, folder, shell="bash"):
    return run(f"_dp_errors={folder}/parts\n{library.load('strict.sh')}\n{strict.command(text)}", folder, shell)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_shell_gives_what_it_gives_by_hand(text, tmp_path):
    syntax.scan(text)
    status, output = run(text, tmp_path)
    assert (status, bool(output)) == (0, True)
    assert strictly(text, tmp_path) == (0, output)


@pytest.mark.parametrize("text", FAILING)
def test_a_part_that_fails_ends_the_command(text, tmp_path):
    assert strictly(text, tmp_path) == (FAILING[text], "")


def test_a_shell_that_is_not_bash_stops_at_a_line_that_fails(tmp_path):
    assert strictly("echo y | cat; sh -c 'exit 3'; echo end", tmp_path, "sh") == (3, "y\n")


@pytest.mark.parametrize("text", ["echo 'open | cat", "if true; then a | b", "a | b )", "$(" * 5000])
def test_text_that_is_not_valid_is_left_for_bash_to_refuse(text):
    assert strict.command(text) == f"_dp_be_strict; _dp_use_pipefail; {text}"


def test_a_single_command_stays_as_it_is():
    assert strict.command("lmp -in 'a|b' >out 2>&1") == "lmp -in 'a|b' >out 2>&1"
