"""Directives that a scheduler would ignore are mended, or refused."""

import pytest

from dispatcher import ConfigError, Machine, RemoteError, Resources, Submission, Task
from dispatcher.script.header import in_effect


@pytest.mark.parametrize(
    "typed", ["-A g", "SBATCH -A g", "  #SBATCH -A g", "#sbatch -A g", "#SBATCH-A g", "#SBATCH\xa0-A g"]
)
def test_a_directive_gets_its_prefix(typed):
    assert in_effect([typed], "#SBATCH") == ["#SBATCH -A g"]


@pytest.mark.parametrize("text", ["# SBATCH -A g", "##SBATCH -A g", "cp \\\n  -r a b", "cat <<E\n-x\nE", "sbatch_me"])
def test_other_lines_stay_as_they_are(text):
    assert in_effect([text], "#SBATCH") == in_effect(text.split("\n"), "#SBATCH") == text.split("\n")


def test_the_job_gets_directives_that_follow_a_command(slurm):
    template = slurm.write("header", "#!/bin/bash\nexport FROM=template\n#SBATCH --comment=first\n")
    resources = {
        "custom_flags": ["-A grant42", "export ALSO=flags", "#SBATCH --time=7"],
        "strategy": {"customized_script_header_template_file": str(template)},
    }
    slurm.run([slurm.task("t", command='squeue -h -j $SLURM_JOB_ID -o "%a %l %k $FROM $ALSO" >out')], resources)
    assert slurm.read("t/out") == "grant42 7:00 first template flags\n"


@pytest.mark.parametrize(
    ("batch_type", "flag"),
    [("PBS", "#SBATCH -A g"), ("Slurm", "#SBATCH \u2013time=7"), ("Slurm", "\u2013time=7"), ("Slurm", "#SLURM -t 7")],
)
def test_one_that_cannot_be_mended_is_refused(tmp_path, batch_type, flag):
    with pytest.raises(ConfigError, match="has no effect"):
        Submission(tmp_path, Machine(batch_type), Resources(custom_flags=[flag]), task_list=[Task("true", "t")]).plan()


@pytest.mark.parametrize(
    "flag", ["#SBATCH --time=2h", "#SBATCH time=5", "#SBATCH --no-such-option", "#SBATCH --mem=lots"]
)
def test_one_that_sbatch_cannot_read_is_no_outage(slurm, flag):
    with pytest.raises(RemoteError, match=r"^sbatch failed"):
        slurm.run(slurm.tasks(1), {"custom_flags": [flag]}, {"outage_timeout": 3})
