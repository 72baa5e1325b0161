"""Prints the licence of every crate that is linked into `gabion`, each text once."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

NAMES = ("licen", "copying", "copyright", "notice", "unlicense")
C_LIBRARY = """The static binary contains the GNU C Library, under the LGPL 2.1 or later, and Rust's standard library,
under Apache-2.0 or MIT. To link it with another C library, build it from its source."""


def output(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def licence_files(crate: Path) -> list[Path]:
    """Some are further down, with C code that the crate bundles."""
    return sorted(path for path in crate.rglob("*") if path.name.lower().startswith(NAMES) and path.is_file())


def main() -> None:
    tree = output("cargo tree --locked -p gabion --edges normal,no-proc-macro --prefix none")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    host = output("rustc --print host-tuple").strip()
    metadata = json.loads(output(f"cargo metadata --locked --format-version 1 --filter-platform {host}"))
    users: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for package in metadata["packages"]:
        name = f"{package['name']} v{package['version']}"
        if package["source"] and name in linked:
            files = licence_files(Path(package["manifest_path"]).parent)
            texts = [path.read_text(errors="replace").strip() for path in files]
            for text in texts or [f"Under {package['license']}. Its source is at {package['repository']}."]:
                users[text][name] = None
    users[Path("/usr/share/common-licenses/LGPL-2.1").read_text().strip()]["The GNU C Library"] = None
    print(C_LIBRARY)
    for text, names in users.items():
        print(f"\n{'=' * 79}\n{', '.join(names)}\n\n{text}")


main()
