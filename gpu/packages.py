"""`python -m gpu.packages fetch|install`: what an environment with torch may lack, as wheels.

Uses only the standard library, and never changes the environment itself.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

NEEDED = [
    *("hydra-core>=1.3", "numpy", "nvidia-ml-py", "orjson", "safetensors", "tqdm"),
    *("pytest", "pytest-xdist"),
]
# NIXL, for either CUDA. These come without their dependencies, of which one is torch.
_NIXL = ["nixl-cu12>=1.5,<2", "nixl-cu13>=1.5,<2"]
_SOURCE_ONLY = "antlr4-python3-runtime==4.9.*"  # which Hydra needs
_GLIBCS = "2014", "_2_17", "_2_27", "_2_28"


def fetch(wheels: Path, versions: list[str], machine: str) -> None:
    """pip comes too, since an environment may have none, or one that cannot say what is missing."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={wheels}", _SOURCE_ONLY], check=True)
    where = [f"--dest={wheels}", f"--find-links={wheels}", "--only-binary=:all:"]
    where += [f"--platform=manylinux{glibc}_{machine}" for glibc in _GLIBCS]
    for version in dict.fromkeys(versions):
        download = [*pip, "download", *where, f"--python-version={version}", "pip", *NEEDED]
        subprocess.run(download, check=True)
        subprocess.run([*download[: -len(NEEDED) - 1], "--no-deps", *_NIXL], check=True)
    size = sum(path.stat().st_size for path in wheels.iterdir())
    print(
        f"{wheels} has {size / 1e6:.0f} MB of wheels, for Python {', '.join(versions)} on {machine}"
    )


def install(wheels: Path, site: Path, nixl: bool = False) -> None:
    """Into `site`. Without the folder of wheels, from pip's index."""
    pip, source = [sys.executable, "-m", "pip"], ["--retries=1"]
    if own := sorted(wheels.glob("pip-*.whl")):
        pip, source = [sys.executable, f"{own[-1]}/pip"], ["--no-index", f"--find-links={wheels}"]
    pip += ["install", "--quiet", "--disable-pip-version-check", *source]
    shutil.rmtree(site, ignore_errors=True)
    environment = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}
    found = []
    for wanted in (NEEDED, *[["--no-deps", *_NIXL]] * nixl):
        plan = [*pip, "--dry-run", "--report=-", *wanted]
        report = subprocess.run(plan, check=True, stdout=subprocess.PIPE, env=environment).stdout
        found += [item["metadata"] for item in json.loads(report)["install"]]
    if missing := [f"{item['name']}=={item['version']}" for item in found]:
        print(f"Installing {', '.join(missing)} in {site}", flush=True)
        command = [*pip, "--no-deps", f"--target={site}", *missing]
        subprocess.run(command, check=True, env=environment)


def main() -> None:
    own = "{}.{}".format(*sys.version_info)
    parser = argparse.ArgumentParser(prog="python -m gpu.packages")
    parser.add_argument("action", choices=["fetch", "install"])
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--python", nargs="*", default=[], help="versions beside this one")
    parser.add_argument("--machine", default=platform.machine())
    parser.add_argument("--nixl", action="store_true", help="install that too")
    arguments = parser.parse_args()
    try:
        if arguments.action == "fetch":
            fetch(arguments.wheels, sorted({own, *arguments.python}), arguments.machine)
        else:
            install(arguments.wheels, Path(".gpu-packages"), arguments.nixl)
    except subprocess.CalledProcessError:
        sys.exit(
            f"pip failed. For this Python, run `make wheels WHEELS_PYTHON={own} WHEELS_MACHINE="
            f"{platform.machine()}` where there is a network, and bring {arguments.wheels} here."
        )


if __name__ == "__main__":
    main()
