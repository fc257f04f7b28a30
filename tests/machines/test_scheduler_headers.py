"""Golden headers of the command-line schedulers."""

from pathlib import Path

import pytest

from dispatcher import Machine, Resources
from dispatcher.engine.request import resources_for
from dispatcher.model import Launch, Run

EVERYTHING = {
    "number_node": 2,
    "cpu_per_node": 4,
    "gpu_per_node": 2,
    "queue_name": "long",
    "walltime": "25h30s",
    "memory": "8G",
    "account": "lab",
}
REPORT = "../logs/dp1-job-1.report"


def script(kind, label=None, **settings):
    machine = Machine(kind, "Local", remote_root="/runs")
    resources = resources_for(machine, Resources(**settings))
    return machine._script(Launch(Run("dp1", Path("/work")), "t", {"dp1-job-1": ()}, resources, label=label))


def header(kind, label=None, **settings):
    return script(kind, label, **settings).partition("\n\n")[0].split("\n")


GOLDEN = {
    "PBS": f"""#!/bin/bash -l
#PBS -l select=2:ncpus=4:mpiprocs=4:ngpus=2:mem=8192mb:ompthreads=1
#PBS -l place=scatter
#PBS -l walltime=25:00:30
#PBS -q long
#PBS -N j-1st-try
#PBS -A lab
#PBS -j oe
#PBS -o {REPORT}""",
    "Torque": f"""#!/bin/bash -l
#PBS -l nodes=2:ppn=4:gpus=2
#PBS -l mem=16384mb
#PBS -l walltime=25:00:30
#PBS -q long
#PBS -N j-1st-try
#PBS -A lab
#PBS -j oe
#PBS -o {REPORT}""",
    "SGE": f"""#!/bin/bash
#$ -S /bin/bash
#$ -N j-1st-try
#$ -q long
#$ -A lab
#$ -o {REPORT}
#$ -e {REPORT}
#$ -cwd
#$ -pe mpi 4
#$ -l h_rt=25:00:30
#$ -l h_vmem=2048M""",
    "LSF": f"""#!/bin/bash -l
#BSUB -n 8
#BSUB -q long
#BSUB -J 1st-try
#BSUB -W 1501
#BSUB -P lab
#BSUB -o {REPORT}
#BSUB -e {REPORT}
#BSUB -R 'span[ptile=4]'
#BSUB -M 8192MB
#BSUB -R 'rusage[mem=8192MB]'""",
    "JH_UniScheduler": f"""#!/bin/bash -l
#JSUB -n 8
#JSUB -q long
#JSUB -J dp1-job-1
#JSUB -W 1501
#JSUB -P lab
#JSUB -o {REPORT}
#JSUB -e {REPORT}
#JSUB -R 'span[ptile=4]'
#JSUB -M 8192
#JSUB -R 'rusage[mem=8192/host]'
#JSUB -gpgpu 2""",
    "Fugaku": f"""#!/bin/bash -l
#PJM -L node=2
#PJM -L rscgrp=long
#PJM -L elapse=25:00:30
#PJM -L node-mem=8192Mi
#PJM --mpi max-proc-per-node=4
#PJM -g lab
#PJM -o {REPORT}
#PJM -j""",
}
# Every generated option once more, as a user might write it.
OWN = {
    "PBS": ["#PBS -l select=1:ncpus=9,walltime=1:00:00 # short", "#PBS -q a -N b -A c", "#PBS -j n", "#PBS -o x"],
    "Torque": ["#PBS -lnodes=1:ppn=9", "#PBS -l pmem=1gb -l walltime=9", "#PBS -q a -N b -A c -j n -o x"],
    "SGE": ["#$ -S /bin/sh -N b -q a -A c -o x -e y -wd /", "#$ -pe smp 2", "#$ -l h_rt=9,mem_free=1G", "true"],
    "LSF": ["#BSUB -n 1 -q a -J b -W 1 -P c -oo x -eo y", '#BSUB -R "rusage[mem=1] span[hosts=1]"'],
    "JH_UniScheduler": ["#JSUB -n 1 -q a -J b -W 1 -P c -o x -e y -M 1\n#JSUB -R span[hosts=1] -gpgpu 1"],
    "Fugaku": ['#PJM --rsc-list "node=1,rscgrp=a,elapse=9,node-mem=1Gi"', "#PJM --mpi max-proc-per-node=1 -g c -o x"],
}


@pytest.mark.parametrize("kind", GOLDEN)
def test_every_key_has_its_directive(kind):
    assert header(kind, "1st try", **EVERYTHING) == GOLDEN[kind].split("\n")


@pytest.mark.parametrize("kind", OWN)
def test_generated_lines_give_way_to_the_users(kind):
    assert header(kind, "label", **EVERYTHING, custom_flags=OWN[kind])[1:] == "\n".join(OWN[kind]).split("\n")


@pytest.mark.parametrize("flags", [["##PBS -q a"], ["#PBS -m n # -q a"]])
def test_a_flag_that_the_scheduler_does_not_read_displaces_nothing(flags):
    assert "#PBS -q long" in header("PBS", queue_name="long", custom_flags=flags)


@pytest.mark.parametrize(
    ("kind", "options", "line"),
    [
        ("LSF", {"gpu_usage": True}, '#BSUB -R "select[ngpus >0] rusage[ngpus_excl_p=2]"'),
        ("LSF", {"gpu_usage": True, "gpu_new_syntax": True}, "#BSUB -gpu 'num=2:mode=shared:j_exclusive=yes'"),
        (
            "LSF",
            {"gpu_usage": True, "gpu_new_syntax": True, "gpu_exclusive": False},
            "#BSUB -gpu 'num=2:mode=shared:j_exclusive=no'",
        ),
        ("LSF", {"gpu_usage": True, "custom_gpu_line": "#BSUB -gpu -"}, "#BSUB -gpu -"),
        ("JH_UniScheduler", {"custom_gpu_line": "#JSUB -gpgpu 9"}, "#JSUB -gpgpu 9"),
    ],
)
def test_gpu_options_give_one_line(kind, options, line):
    assert [each for each in header(kind, gpu_per_node=2, kwargs=options) if "gpu" in each] == [line]


def test_grid_engines_own_options():
    lines = header("SGE", "label", cpu_per_node=3, kwargs={"sge_pe_name": "smp", "job_name": "mine"})
    assert {"#$ -pe smp 3", "#$ -N mine"} <= set(lines)
    assert not [line for line in header("SGE", kwargs={"pe_name": ""}) if "-pe" in line]
    assert "#$ -q long" in header("SGE", queue_name="long", custom_flags=["#$ -soft -q fast"])


def test_a_long_name_is_cut_to_what_old_servers_take():
    (line,) = [line for line in header("PBS", "a rather long task name") if " -N " in line]
    assert line.startswith("#PBS -N a-rath-") and len(line.split()[-1]) == 15


def test_a_template_without_an_output_flag_still_gets_a_job_log(tmp_path):
    (tmp_path / "header").write_text("#!/bin/bash\n#PBS -q {queue_name}\n")
    text = script(
        "PBS", queue_name="long", strategy={"customized_script_header_template_file": str(tmp_path / "header")}
    )
    assert text.startswith("#!/bin/bash\n#PBS -q long\n\n")
    assert "\nexec >>/runs/dp1/logs/dp1-job-1.0 2>&1\n" in text


@pytest.mark.parametrize(
    ("flag", "generated"),
    [
        ("mem=3gb", ["nodes=2:ppn=4:ngpus=2"]),
        ("ncpus=16", ["nodes=2:ngpus=2", "mem=16384mb"]),
        ("nodes=2:ppn=8", ["ngpus=4", "mem=16384mb"]),
        ("nodes=2:ppn=8:ngpus=1,mem=1gb", []),
        ("place=pack", ["select=2:ncpus=4:mpiprocs=4:ngpus=2:mem=8192mb:ompthreads=1"]),
        ("select=1:mem=1gb", []),
    ],
)
def test_pbs_asks_in_the_form_that_the_users_own_resources_allow(flag, generated):
    lines = header("PBS", **{**EVERYTHING, "walltime": None}, custom_flags=[f"#PBS -l {flag}"])
    assert [line.split()[2] for line in lines if line.startswith("#PBS -l")] == [*generated, flag]
