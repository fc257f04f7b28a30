"""Machines for a lab, each with a remote root of its own."""

import json

from dispatcher import Submission
from tests.support import services

HELD = {"custom_flags": ["#SBATCH --hold"]}


def _entry(lab, name, machine, resources):
    (root := lab.remote / name).mkdir(exist_ok=True)
    root.chmod(0o777)
    resources = {"max_jobs": 2, "envs": {"SITE": name}, **resources}
    return {"name": name, "machine": {**machine, "remote_root": str(root)}, "resources": resources}


def desk(lab, name="desk", **resources):
    return _entry(lab, name, {"batch_type": "Shell", "context_type": "Local"}, resources)


def remote(lab, name="cluster", batch_type="Slurm", port=None, machine=None, **resources):
    profile = services.ssh_profile(transport="openssh", **({"port": port} if port else {}))
    described = {"batch_type": batch_type, "context_type": "SSH", "remote_profile": profile, **(machine or {})}
    return _entry(lab, name, described, resources)


def file(lab, tasks, machines, resources=None, **more):
    data = {"work_base": str(lab.work), "machines": machines, "resources": resources or {}, **more}
    (path := lab.root / "submission.json").write_text(json.dumps({**data, "task_list": [t.serialize() for t in tasks]}))
    return path


def run(lab, tasks, machines, resources=None, **options):
    submission = Submission.submission_from_json(file(lab, tasks, machines, resources))
    submission.run_submission(check_interval=0.5, **options)


def on_both(lab, count=2):
    """Shell text that waits until tasks have begun at so many sites."""
    seen = f"ls {lab.shared} | grep -c ^at-"
    return f"touch {lab.shared}/at-$SITE; until [ $({seen}) -ge {count} ] || [ ! -e {lab.ledger} ]; do sleep 0.1; done"


def status(lab):
    (found,) = json.loads(lab.cli("status", "work", "--json", "--tasks").stdout)["runs"]
    return found


def where(lab):
    return {task["name"]: task["machine"] for task in status(lab)["tasks"]}


def leaves_nothing(lab):
    return not [path for path in lab.remote.glob("*/d*") if path.is_dir()]


def once(tasks):
    return {task.task_work_path: 1 for task in tasks}
