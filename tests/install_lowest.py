"""Installs the package with each requirement, the extras' too, at its lower bound."""

import configparser
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def lowest_requirements():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = [text for name, text in config["options.extras_require"].items() if name != "all"]
    lines = [line for text in (config["options"]["install_requires"], *extras) for line in text.splitlines() if line]
    if unbounded := [line for line in lines if ">=" not in line.partition(";")[0]]:
        sys.exit(f"setup.cfg gives no lower bound for {', '.join(unbounded)}")
    return [line.replace(">=", "==", 1) for line in lines]


if __name__ == "__main__":
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--editable", ROOT]
    sys.exit(subprocess.run([*install, *lowest_requirements()]).returncode)
