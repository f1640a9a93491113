"""wheel_sbom.py WHEEL CONDA NVCC FOLDER: writes the wheel into the folder, with its CUDA release in its version, an
SBOM of what it bundles or links statically, and their licences."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any


@dataclass
class Component:
    name: str
    version: str
    licence: str
    purl: str
    licence_files: list[Path]
    library: str | None = None  # how its file's name begins, unless it is linked statically


def from_conda(prefix: Path, name: str, library: str | None = None) -> Component:
    [record] = (json.loads(path.read_text()) for path in prefix.glob(f"conda-meta/{name}-[0-9]*.json"))
    files = [path for path in Path(record["extracted_package_dir"], "info/licenses").rglob("*") if path.is_file()]
    purl = f"pkg:conda/{name}@{record['version']}?build={record['build']}&channel=conda-forge"
    return Component(name, record["version"], record["license"], purl, files, library)


def from_pypi(packages: Path, name: str) -> Component:
    [found] = Distribution.discover(name=name, path=[str(packages)])
    files = [Path(str(found.locate_file(file))) for file in found.files or [] if file.name.lower().startswith("licen")]
    licence = found.metadata["License-Expression"] or found.metadata["License"] or "see its licence file"
    return Component(name, found.version, licence, f"pkg:pypi/{name}@{found.version}", files)


def from_debian(name: str, licence: str, library: str) -> Component:
    version = subprocess.check_output(["dpkg-query", "-W", "-f", "${Version}", name], text=True)
    notice = Path("/usr/share/doc", name, "copyright")
    return Component(name, version, licence, f"pkg:deb/debian/{name}@{version}", [notice], library)


def components(conda: Path, toolkit: Path, libraries: list[Path]) -> list[Component]:
    [cxx] = (path.name.rsplit("-", 2)[0] for path in conda.glob("conda-meta/libstdcxx-devel*.json"))
    found = [from_conda(conda, "libgcrypt-lib", "libgcrypt-"), from_conda(conda, "libgpg-error", "libgpg-error-")]
    found += [from_conda(conda, name) for name in (cxx, "cli11", "nlohmann_json")]
    next(each for each in found if each.name == cxx).licence_files = list(conda.glob("share/licenses/libstdc++/*"))
    if (toolkit / "conda-meta").exists():
        found += [from_conda(toolkit, name) for name in ("cuda-cudart-static", "cuda-nvtx-dev")]
    else:
        found += [from_pypi(toolkit.parents[1], name) for name in ("nvidia-cuda-runtime", "nvidia-nvtx")]
    if any(library.name.startswith("libIPSec_MB-") for library in libraries):
        found.append(from_debian("libipsec-mb-dev", "BSD-3-Clause", "libIPSec_MB-"))
    return found


def describe(component: Component, file: Path | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"type": "library", "bom-ref": component.purl, "purl": component.purl}
    entry |= {
        "name": component.name,
        "version": component.version,
        "licenses": [{"license": {"name": component.licence}}],
    }
    if not file:
        return entry | {"description": "Linked statically"}
    hashes = [{"alg": "SHA-256", "content": hashlib.sha256(file.read_bytes()).hexdigest()}]
    return entry | {"description": f"Bundled as hushring.libs/{file.name}", "hashes": hashes}


def add_sbom(root: Path, info: Path, version: str, conda: Path, toolkit: Path) -> None:
    libraries = sorted(root.glob("hushring.libs/*"))
    entries = []
    for component in components(conda, toolkit, libraries):
        file = None
        if component.library:
            [file] = (each for each in libraries if each.name.startswith(component.library))
            libraries.remove(file)
        entries.append(describe(component, file))
        folder = info / "licenses" / component.name
        folder.mkdir(parents=True)
        for notice in component.licence_files:
            shutil.copyfile(notice, folder / notice.name)
    if libraries:
        sys.exit(f"wheel_sbom.py does not know where {libraries[0].name} comes from")
    ours = {"type": "library", "bom-ref": "hushring", "name": "hushring", "version": version}
    sbom = {"bomFormat": "CycloneDX", "specVersion": "1.6", "version": 1, "metadata": {"component": ours}}
    uses = [{"ref": "hushring", "dependsOn": [entry["bom-ref"] for entry in entries]}]
    # auditwheel's own knows only what the system's package manager does.
    shutil.rmtree(info / "sboms", ignore_errors=True)
    (info / "sboms").mkdir()
    (info / "sboms/hushring.cdx.json").write_text(
        json.dumps(sbom | {"components": entries, "dependencies": uses}, indent=2)
    )


def main(wheel: Path, conda: Path, nvcc: Path, folder: Path) -> None:
    [major] = re.findall(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    plain = wheel.name.split("-")[1]
    version = f"{plain}+cu{major}"
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "wheel", "unpack", "--dest", scratch, wheel], check=True)
        root = Path(scratch, f"hushring-{plain}")
        info = (root / f"hushring-{plain}.dist-info").rename(root / f"hushring-{version}.dist-info")
        metadata = (info / "METADATA").read_text().replace(f"\nVersion: {plain}\n", f"\nVersion: {version}\n", 1)
        (info / "METADATA").write_text(metadata)
        add_sbom(root, info, version, conda, nvcc.parents[1])
        folder.mkdir(exist_ok=True)
        subprocess.run([sys.executable, "-m", "wheel", "pack", "--dest-dir", folder, root], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:5]))
