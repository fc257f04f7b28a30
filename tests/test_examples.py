import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.backends.shell_and_slurm import configure
from tests.support import services
from tests.support.waiting import until

EXAMPLES = Path(__file__).parent.parent / "examples"


def copy_of(name, lab):
    return Path(shutil.copytree(EXAMPLES / name, lab.root / name, ignore=shutil.ignore_patterns("work")))


def test_the_demo_finds_the_phase_transition_and_then_has_nothing_to_do(lab):
    command = [sys.executable, copy_of("ising", lab) / "sweep.py"]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    values = dict(re.findall(r"T(\d\.\d)  (\S+)", first.stdout))
    assert abs(float(values["2.0"]) - 0.9113) < 0.02  # Onsager's exact value.
    assert float(values["3.4"]) < 0.3
    assert (second.stdout, "20 skipped" in second.stderr) == (first.stdout, True)


def test_a_lammps_sweep_on_slurm_over_ssh_survives_a_kill_halfway(lab):
    services.need(shutil.which("lmp"), "install LAMMPS with `sudo tests/services/programs up`")
    example = copy_of("lammps", configure(lab, "Slurm", "SSH"))
    (example / "machine.json").write_text(json.dumps(lab.machine))
    resources = json.loads((example / "resources.json").read_text())
    resources["prepend_script"] = [f'lmp() {{ {lab.note("$USER@${PWD##*/}")}; command lmp "$@"; }}']
    (example / "resources.json").write_text(json.dumps(resources))

    def results():
        return sorted(example.glob("work/*/result.txt"))

    with subprocess.Popen([sys.executable, example / "sweep.py"]) as driver:
        until(lambda: len(results()) >= 16, 200)
        driver.kill()
    assert len(results()) < 40
    subprocess.run([sys.executable, example / "sweep.py"], check=True)

    assert len(results()) == 40
    assert lab.ran() == {f"dispatcher@{path.parent.name}": 1 for path in results()}
    environment = {**os.environ, **{name: str(value) for name, value in resources["envs"].items()}}
    for path in results():
        dispatched = path.read_text()
        path.unlink()
        subprocess.run(["lmp", "-in", "in.lammps", "-screen", "none"], cwd=path.parent, env=environment, check=True)
        assert path.read_text() == dispatched


def test_lammps_goes_through_several_slurm_jobs_and_ends_where_an_unbroken_run_does(slurm):
    services.need(shutil.which("lmp"), "install LAMMPS with `sudo tests/services/programs up`")
    example = copy_of("lammps-restart", slurm)
    (example / "machine.json").write_text(json.dumps(slurm.machine))
    script = example / "in.lammps"
    # A pause after each leg, so that a fast machine needs as many jobs as a slow one.
    script.write_text(
        script.read_text().replace("20000", "5000").replace("jump            SELF leg", "shell sleep 1\njump SELF leg")
    )
    resources = json.loads((example / "resources.json").read_text())
    (example / "resources.json").write_text(json.dumps({**resources, "warn_before": "56s"}))
    printed = subprocess.run(
        [sys.executable, example / "long_run.py"], check=True, capture_output=True, text=True
    ).stdout

    unbroken = slurm.root / "unbroken"
    unbroken.mkdir()
    (unbroken / "in.lammps").write_text(script.read_text().replace("shell sleep 1", ""))
    environment = {**os.environ, **{name: str(value) for name, value in resources["envs"].items()}}
    subprocess.run(["lmp", "-in", "in.lammps", "-screen", "none"], cwd=unbroken, env=environment, check=True)
    result, jobs = printed.splitlines()
    assert (result, result[:10]) == ((unbroken / "result.txt").read_text().strip(), "step=5000 ")
    assert int(jobs.split()[1]) >= 3


def test_the_lammps_study_runs_as_one_submission_and_an_edit_repeats_only_what_it_touches(lab):
    services.need(shutil.which("lmp"), "install LAMMPS with `sudo tests/services/programs up`")
    example = copy_of("lammps-pipeline", configure(lab, "Slurm", "SSH"))
    (example / "machine.json").write_text(json.dumps(lab.machine))
    script = example / "study.py"
    command = [sys.executable, script, example / "machine.json"]
    first = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "79 to run" in first.stderr and not list(example.glob("work/**/trajectory"))
    assert [1.5 < float(line.split()[1]) < 5 for line in first.stdout.splitlines()] == [True] * 6
    script.write_text(script.read_text().replace("sum / n }", "0 + sum / n }"))
    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "42 skipped as finished, 37 to run" in second.stderr and second.stdout == first.stdout
