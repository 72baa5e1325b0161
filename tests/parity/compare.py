"""Installs the projects of projects.toml, or compares how their tests end outside a sandbox and inside one.

    compare.py install|compare [PROJECT...]

tests/parity/run calls this, with a scratch home directory that the projects are put in.
"""

import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path

SUITE = Path(__file__).resolve().parent
HOME = Path.home()
LOGS = SUITE.parent / "logs"
TIMEOUT_SECONDS = 600

with open(SUITE / "projects.toml", "rb") as file:
    SETTINGS = tomllib.load(file)


def run(command, directory, log):
    """Runs a command with its output in `log`, and returns its exit status."""
    with open(log, "wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=directory, timeout=TIMEOUT_SECONDS, **streams).returncode


def install(name, project):
    """Makes the project a repository with one commit and its dependencies, as a developer would have it."""
    directory = HOME / name
    if (directory / ".git").exists():
        return True
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    script = "\n".join([f"suite={SUITE}", SETTINGS["functions"], project["install"], "commit_all"])
    log = LOGS / f"{name}.install"
    if run(["bash", "-euo", "pipefail", "-c", script], directory, log) != 0:
        print(f"{name}: could not be installed\n{log.read_text(errors='replace')[-3000:]}")
        return False
    return True


def passed_tests(project, log):
    """Counts the tests that have passed, by name. Some suites use a name more than once."""
    pattern = SETTINGS["passes"][project["format"]]
    return Counter(re.findall(pattern, log.read_text(errors="replace"), re.MULTILINE))


def compare(name, project):
    """Returns whether the same tests pass on both sides, which start from the same files."""
    directory = HOME / name
    command = ["sh", "-ec", project["test"]]
    outside_log, inside_log = LOGS / f"{name}.outside", LOGS / f"{name}.inside"
    started = time.monotonic()

    # The run outside changes the project, so it gets a copy at the same path.
    original = directory.rename(HOME / f".{name}")
    try:
        subprocess.run(["cp", "-a", original, directory], check=True)
        outside_status = run(command, directory, outside_log)
    finally:
        shutil.rmtree(directory)
        original.rename(directory)
    inside_status = run([os.environ["GABION_TEST_BINARY"], "run", "--rm", "--", *command], directory, inside_log)

    outside, inside = passed_tests(project, outside_log), passed_tests(project, inside_log)
    seconds = time.monotonic() - started
    print(f"{name}: {outside.total()} passed outside and {inside.total()} inside, in {seconds:.0f} s")
    problems = [f"passes only outside: {test}" for test in outside - inside]
    problems += [f"passes only inside: {test}" for test in inside - outside]
    if outside_status != inside_status:
        problems.append(f"exits {outside_status} outside and {inside_status} inside")
    if not outside:
        problems.append("no test passes outside, so there is nothing to compare")
    for problem in problems[:30]:
        print(f"    {problem}")
    if problems:
        print(inside_log.read_text(errors="replace")[-2000:])
    return not problems


def main():
    action = {"install": install, "compare": compare}[sys.argv[1]]
    projects = SETTINGS["projects"]
    names = sys.argv[2:] or list(projects)
    for name in names:
        if name not in projects:
            sys.exit(f"there is no project called {name}; there are {', '.join(projects)}")
    LOGS.mkdir(exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    failed = []
    for name in names:
        if not action(name, projects[name]):
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
