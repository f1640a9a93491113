"""An emulated Debian machine with two Soft-RoCE devices, which is the only RDMA that the tests can count on.

  machine.py prepare        fetches a kernel into the build folder; `make rdma-machine` also installs the packages
  machine.py run WORD...    runs the command there as root, in this folder, and exits with its status

The guest has no network device but its own. It sees this machine's files, and what it writes to them is lost. Its
status is 124 after TEST_RDMA_SECONDS (3600), and 77 if the machine has not been prepared. guest-init.sh has the rest.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build")).resolve() / "rdma-machine"
# In the order of loading. A module that has no file is part of the kernel.
MODULES = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "veth",
    "sch_netem",
    "crc32_generic",
    "rdma_rxe",
]
# Those modules and what they need are in these parts of the package.
FOLDERS = re.compile(r"/kernel/(crypto|lib|fs|net|drivers/(virtio|char|infiniband/(core|sw)|net/veth))\b")
PASSED_ON = re.compile(r"PATH|HOME|BUILD_DIR|CUDART|LIBNCCL|SOAK|(PYTHON|TEST_|HUSHRING_|NCCL_|UCX_).*")


def download_kernel(folder):
    """Gives Debian's current package, which is never installed."""
    depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    (name,) = re.findall(r"Depends: (linux-image-\S+)", depends)
    subprocess.run(["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", name], cwd=folder, check=True)
    return next(folder.glob("*.deb"))


def read_package(package):
    """Gives the kernel, and the contents of modules by their names."""
    kernel, modules = None, {}
    with (
        subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as unpacker,
        tarfile.open(fileobj=unpacker.stdout, mode="r|", bufsize=1 << 16) as archive,
    ):
        for member in filter(tarfile.TarInfo.isfile, archive):
            name = Path(member.name).name
            if name.startswith("vmlinuz"):
                kernel = archive.extractfile(member).read()
            elif ".ko" in name and FOLDERS.search(member.name):
                modules[name.partition(".")[0].replace("-", "_")] = archive.extractfile(member).read()
    return kernel, modules


def with_dependencies(names, modules, ordered):
    for name in names:
        if name in modules and name not in ordered:
            code = modules[name] if modules[name].startswith(b"\x7fELF") else lzma.decompress(modules[name])
            needed = re.search(rb"\0depends=([^\0]*)", code)[1].decode().replace("-", "_").split(",")
            with_dependencies(needed, modules, ordered)[name] = code
    return ordered


def prepare():
    if (CACHE / "kernel").exists():
        return
    (CACHE / "root/modules").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        kernel, modules = read_package(download_kernel(Path(folder)))
    for number, (name, code) in enumerate(with_dependencies(MODULES, modules, {}).items()):
        (CACHE / f"root/modules/{number:02}-{name}.ko").write_bytes(code)
    (CACHE / "kernel").write_bytes(kernel)


def make_initramfs(folder, command):
    root = shutil.copytree(CACHE / "root", folder / "root")
    shutil.copy(shutil.which("busybox"), root)
    shutil.copy(HERE / "guest-init.sh", root / "init")
    variables = [f"{name}={value}" for name, value in os.environ.items() if PASSED_ON.fullmatch(name)]
    words = ["env", "-C", os.getcwd(), *variables, "TEST_RDMA_DEVICES=rxe0 rxe1", *command]
    (root / "command").write_text(shlex.join(words))
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*"))).encode()
    packed = subprocess.run(["busybox", "cpio", "-oH", "newc"], cwd=root, input=names, capture_output=True, check=True)
    (folder / "initramfs").write_bytes(packed.stdout)


def qemu(folder):
    words = ["qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
    words += ["-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "4G"]
    words += ["-kernel", CACHE / "kernel", "-initrd", folder / "initramfs", "-serial", f"file:{folder}/console"]
    words += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"]
    words += ["-virtfs", "local,path=/,mount_tag=files,security_model=none,readonly=on,multidevs=remap"]
    words += ["-device", "virtio-serial"]
    for number, path in enumerate(["/dev/stdout", folder / "status"], 1):
        words += ["-chardev", f"file,id=port{number},path={path}"]
        words += ["-device", f"virtserialport,nr={number},chardev=port{number}"]
    return words


def run(command):
    if not ((CACHE / "kernel").exists() and shutil.which("qemu-system-x86_64") and shutil.which("busybox")):
        print("skipped: the virtual machine needs `make rdma-machine`, on Debian for x86-64")
        return 77
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_initramfs(folder, command)
        limited = ["timeout", "--foreground", os.environ.get("TEST_RDMA_SECONDS", "3600"), *qemu(folder)]
        with subprocess.Popen(limited, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as machine:
            while output := machine.stdout.read1():
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
        if (status := folder / "status").exists() and status.read_text().strip():
            return int(status.read_text())
        console = (folder / "console").read_text(errors="replace") if (folder / "console").exists() else ""
        print("the guest did not finish; its console ends:", console.partition("Kernel panic")[0][-3000:], sep="\n")
        return machine.returncode or 1


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prepare"]:
            prepare()
        case ["run", *words] if words:
            sys.exit(run(words))
        case _:
            sys.exit(__doc__)
