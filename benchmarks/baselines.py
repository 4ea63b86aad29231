"""Installing the baseline programs in a separate virtual environment.

That environment also imports the project's packages, so both sides use the same torch.
"""

import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

SB3, WANDB = "stable-baselines3", "wandb"


def install_packages(directory: Path, packages: Iterable[str]) -> None:
    """A package that pip cannot install is skipped, and its benchmarks report that."""
    for package in packages:
        if get_installed_version(directory, package):
            continue
        print(f"Installing {package} in {directory}", file=sys.stderr)
        if not get_python_path(directory).exists():
            venv.create(directory, symlinks=True)
        statements = "; ".join(f"site.addsitedir({path!r})" for path in site.getsitepackages())
        (_get_site_packages(directory) / "project.pth").write_text(f"import site; {statements}\n")
        subprocess.run([get_python_path(directory), "-m", "pip", "install", "--quiet", package])


def get_python_path(directory: Path) -> Path:
    return directory / "bin" / "python"


def get_installed_version(directory: Path, package: str) -> str | None:
    distributions = metadata.distributions(name=package, path=[str(_get_site_packages(directory))])
    return next((distribution.version for distribution in distributions), None)


def _get_site_packages(directory: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
