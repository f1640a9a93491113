"""Checks that every include in src/ points to the file's own folder, or to one that comes earlier in ORDER."""

import re
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "src"

# docs/internals/architecture.md says what each folder is for.
ORDER = [
    *("base", "crypto", "engine"),
    *("kernels/device", "kernels", "kernels/helper", "kernels/escort"),
    *("net/transport", "net/connection", "net/channel", "net"),
    *("coll/schedule", "coll/group", "coll/bootstrap", "coll/aggregator", "coll/plan", "coll/run", "coll"),
    *("guard", "env", "nccl", "mpi", "tune"),
]
# These come last, and none uses another.
FRONTS = ["plugin", "api", "mpi/profiling", "guard/preload", "guard/core", "cli"]


def folder_of(file: Path) -> str | None:
    """The innermost listed folder that holds the file."""
    return next((str(parent) for parent in file.parents if str(parent) in ORDER + FRONTS), None)


def may_use(user: str, used: str | None) -> bool:
    return used == user or used in (ORDER[: ORDER.index(user)] if user in ORDER else ORDER)


def faults(sources: Path) -> list[str]:
    found = []
    for path in sorted(sources.rglob("*.[ch]*")):
        file = path.relative_to(sources)
        user = folder_of(file)
        if user is None:
            found.append(f"src/{file}: its folder has no place in the order")
            continue
        for name in re.findall(r'^\s*#\s*include "(.*)"', path.read_text(), re.MULTILINE):
            public = name.startswith("hushring/") and user in ("api", "mpi/profiling")
            if not public and (".." in name or not may_use(user, folder_of(Path(name)))):
                found.append(f"src/{file}: {user}/ may not include {name}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(SOURCES)) or None)
