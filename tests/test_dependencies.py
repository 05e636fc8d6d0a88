"""`scripts/test --lowest` proves the bounds. This checks that none is missing."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
FOR_USERS = [
    Requirement(line) for line in PROJECT["dependencies"] + EXTRAS["bench"] + EXTRAS["eval"]
]


def imported_packages():
    packages = set()
    for path in (ROOT / "octavo").rglob("*.py"):
        if path.name == "openvino_program.py":  # it runs in OpenVINO's own environment
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                packages.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                packages.add(node.module.partition(".")[0])
    return packages - sys.stdlib_module_names - {"octavo"}


def test_whatever_is_imported_is_declared():
    declared = {canonicalize_name(requirement.name) for requirement in FOR_USERS}
    providers = packages_distributions()
    undeclared = {
        package
        for package in imported_packages()
        if declared.isdisjoint(map(canonicalize_name, providers.get(package, [package])))
    }
    assert not undeclared


def test_every_dependency_has_a_lower_bound():
    for requirement in FOR_USERS + list(map(Requirement, EXTRAS["dev"])):
        assert ">=" in {specifier.operator for specifier in requirement.specifier}, requirement
