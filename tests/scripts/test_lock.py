import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def test_the_lock_holds_every_declared_dependency_at_its_pinned_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + [line for extra in project["optional-dependencies"].values() for line in extra]
    pins = {f"{requirement.name}{requirement.specifier}" for requirement in map(Requirement, declared)}
    assert pins <= set((ROOT / "requirements.lock").read_text().splitlines()), "run: bash scripts/lock.sh"
