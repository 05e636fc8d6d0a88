"""Requests that are made from a server's own description of itself."""

import re
import subprocess
import sys


def statuses_of_examples(http, paths):
    """`paths` is a pattern."""
    spec = http.get("/openapi.json").json()
    statuses = {}
    for path, methods in spec["paths"].items():
        if "post" in methods and re.search(paths, path):
            name = methods["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
            [body] = spec["components"]["schemas"][name.rpartition("/")[2]]["examples"]
            statuses[path] = http.post(path, json=body).status_code
    return statuses


def assert_no_server_error(http, folder, paths):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{http.base_url}openapi.json"]
    flags = """--checks not_a_server_error --seed 0 --max-examples 25 --phases examples,fuzzing
        --suppress-health-check all --include-path-regex"""
    header = f"Authorization: {http.headers['authorization']}"
    result = subprocess.run(
        [*command, *flags.split(), paths, "--header", header],
        capture_output=True,
        text=True,
        cwd=folder,
    )
    assert result.returncode == 0, result.stdout
