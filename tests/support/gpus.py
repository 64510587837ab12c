"""A host with GPUs, as far as nvidia-smi can say."""

import os


def uuid(number):
    return f"GPU-{number}abc0000-0000-0000-0000-000000000000"


def install_program(folder, monkeypatch, name, script):
    (programs := folder / "bin").mkdir(exist_ok=True)
    (programs / name).write_text(f"#!/bin/sh\n{script}\n")
    (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)


def pretend_gpus(folder, monkeypatch, count, mebibytes=81559, driver="580.1"):
    facts = f"NVIDIA H100, {mebibytes}, {mebibytes}, {driver}"
    rows = [f"{n}, {uuid(n)}, {facts}" for n in range(count)]
    install_program(folder, monkeypatch, "nvidia-smi", "".join(f"echo '{row}'\n" for row in rows))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
