"""How the heat capacity of a Lennard-Jones mixture depends on its make-up: relax, run MD, analyse, and fit.

It is one submission of 79 tasks. Once it is submitted, all four stages run with the laptop closed, and the trajectories
never leave the cluster. Usage: python study.py MACHINE.json
"""

import sys
from pathlib import Path

from dispatcher import Machine, Resources, Submission, Task

FORCES = """pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
pair_coeff 2 2 0.5 0.88
pair_coeff 1 2 1.5 0.8
"""
RELAX = """lattice fcc 1.0
region cell block 0 3 0 3 0 3
create_box 2 cell
create_atoms 1 box
set type 1 type/ratio 2 ${share} 2026
mass * 1.0
include ../../forces.in
minimize 1e-6 1e-8 200 2000
write_data relaxed.data nocoeff
"""
MD = """read_data ../relax/relaxed.data
include ../../forces.in
velocity all create ${T} 2026 loop geom
fix bath all nvt temp ${T} ${T} 0.5
run 200
compute energy all pe/atom
dump frames all custom 20 trajectory id x y z c_energy
run 400
"""
MEAN_ENERGY = "awk 'NF == 5 && $1 + 0 { sum += $5; n++ } END { print {share}, {T}, sum / n }' ../trajectory >energy"
SLOPES = (
    "awk '{ n[$1]++; x[$1] += $2; y[$1] += $3; xx[$1] += $2 * $2; xy[$1] += $2 * $3 } END { for (s in n) "
    "print s, 1.5 + (n[s] * xy[s] - x[s] * y[s]) / (n[s] * xx[s] - x[s] ^ 2) }' ../*/T*/analysis/energy | sort >fit.txt"
)
# One process for each task, so Open MPI needs no network.
# Tasks that share its temporary folder remove it under each other.
ALONE = {"ess_singleton_isolated": 1, "orte_tmpdir_base": ".", "btl": "self", "pml": "ob1"}

work = Path(__file__).resolve().parent / "work"
work.mkdir(exist_ok=True)
for name, text in {"forces.in": FORCES, "relax.in": RELAX, "md.in": MD}.items():
    (work / name).write_text(text)

mixtures = [{"share": f"{0.1 * n:.1f}"} for n in range(1, 7)]
points = [{**mixture, "T": f"{0.8 + 0.2 * n:.1f}"} for mixture in mixtures for n in range(6)]
tasks = [
    *Task.map(
        "lmp -in ../../relax.in -var share {share}",
        mixtures,
        task_work_path="B{share}/relax",
        forward_files=["../../relax.in", "../../forces.in"],
        backward_files=["relaxed.data"],
    ),
    *Task.map(
        "lmp -in ../../md.in -var T {T}",
        points,
        task_work_path="B{share}/T{T}",
        forward_files=["../../md.in", "../../forces.in", "../relax/relaxed.data"],
        remote_outputs=["trajectory"],
    ),
    *Task.map(
        MEAN_ENERGY,
        points,
        task_work_path="B{share}/T{T}/analysis",
        forward_files=["../trajectory"],
        backward_files=["energy"],
    ),
    Task(SLOPES, "fit", ["../*/T*/analysis/energy"], ["fit.txt"], allow_missing=True),
]

envs = {"OMP_NUM_THREADS": 1, **{f"OMPI_MCA_{name}": value for name, value in ALONE.items()}}
resources = Resources(max_jobs=8, walltime="20m", envs=envs)
Submission(work, Machine.load_from_json(sys.argv[1]), resources, task_list=tasks).run_submission()
print((work / "fit/fit.txt").read_text(), end="")
