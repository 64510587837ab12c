"""What travels to a machine with no network: `python -m benchmarks.gpu.carry pack|unpack`."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.gpu.run import ROOT

CARRIED = ROOT / "build/gpu-wheels"
UNPACKED = ROOT / "build/gpu-packages"
PACKAGES = UNPACKED / "python"
REDIS = UNPACKED / "redis"

_REDIS_ARCHIVE = "redis.tar.gz"
# conda-forge's build needs only glibc 2.17 and OpenSSL, which it looks for in ../lib.
_REDIS_PACKAGE = "redis-server=7.2.11"
_REDIS_FILES = ["bin/redis-server", "lib/libssl.so.3", "lib/libcrypto.so.3"]
_PLATFORMS = ["manylinux2014_x86_64", "manylinux_2_28_x86_64", "manylinux_2_31_x86_64"]
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def pack(python_version, most_mib):
    """Fill CARRIED, and fail if it and the working tree are too large to upload."""
    shutil.rmtree(CARRIED, ignore_errors=True)
    _download_wheels(python_version)
    if shutil.which("micromamba"):
        _archive_redis()
    else:
        print("Without micromamba no Redis is carried, so the GPU's machine needs redis-server.")
    check_size(CARRIED.iterdir(), _working_tree(), most_mib)


def check_size(carried, tree, most_mib):
    """Exit if the carried files and those of the working tree are too large together."""
    carried_mib = _mib(carried)
    tree_mib = _mib(tree)
    sizes = f"{carried_mib:.1f} MiB to carry and {tree_mib:.1f} in the working tree"
    if carried_mib + tree_mib > most_mib:
        sys.exit(f"{sizes} are more than the limit of {most_mib:g}.")
    print(f"{sizes}, of at most {most_mib:g}.")


def unpack():
    """Make UNPACKED hold what is in CARRIED, and nothing that an earlier run left."""
    files = sorted(CARRIED.glob("*"))
    listing = "".join(f"{file.name} {file.stat().st_size}\n" for file in files)
    stamp = UNPACKED / "unpacked.txt"
    if stamp.exists() and stamp.read_text() == listing:
        return
    shutil.rmtree(UNPACKED, ignore_errors=True)
    PACKAGES.mkdir(parents=True)
    wheels = [file for file in files if file.suffix == ".whl"]
    if wheels:
        options = ["--no-index", "--no-deps", "--no-compile", "--root-user-action", "ignore"]
        subprocess.run([*_PIP, "install", *options, "--target", PACKAGES, *wheels], check=True)
    else:
        print(f"{CARRIED} has no wheels, so only this machine's own packages are used.")
    if (CARRIED / _REDIS_ARCHIVE).exists():
        with tarfile.open(CARRIED / _REDIS_ARCHIVE) as archive:
            archive.extractall(REDIS, filter="data")
    stamp.write_text(listing)


def _download_wheels(python_version):
    command = [*_PIP, "download", "--no-deps", "--only-binary", ":all:"]
    command += ["--python-version", python_version]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    command += ["--dest", CARRIED, "--requirement", ROOT / "tests/gpu/wheels.txt"]
    subprocess.run(command, check=True)


def _archive_redis():
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "redis")
        command = ["micromamba", "create", "--yes", "--quiet", "--platform", "linux-64"]
        command += ["--prefix", prefix, "--channel", "conda-forge", _REDIS_PACKAGE]
        subprocess.run(command, check=True)
        path = CARRIED / _REDIS_ARCHIVE
        with tarfile.open(path, "w:gz", compresslevel=6, dereference=True) as archive:
            for name in _REDIS_FILES:
                archive.add(prefix / name, name)


def _working_tree():
    """The files that git tracks or does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True)
    return [ROOT / name for name in names.split("\0")]


def _mib(paths):
    return sum(path.stat().st_size for path in paths if path.is_file()) / 2**20


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.carry")
    parser.add_argument("action", choices=["pack", "unpack"])
    parser.add_argument("--python", default="3.12", help="the version on the GPU's machine")
    parser.add_argument("--most-mib", type=float, default=64, help="the most that can be uploaded")
    options = parser.parse_args()
    if options.action == "pack":
        pack(options.python, options.most_mib)
    else:
        unpack()


if __name__ == "__main__":
    main()
