"""Run PyTensor's own tests, and compare all that they compute with the mode "JAXLINKER".

CHECKOUT is PyTensor's repository, at about the installed version. Only its tests are used. The
command fails if a test differs that differences.txt does not list.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# These compile for other backends, or only measure.
LEFT_OUT = ("tests/link/", "tests/benchmarks/")
FLAGS = "cxx=,mode=FAST_COMPILE,on_opt_error=raise"


def known_differences():
    """Return the patterns of the list, in which lines that are not indented give the reasons."""
    lines = (HERE / "differences.txt").read_text().splitlines()
    return [line.strip() for line in lines if line.startswith(" ")]


def is_known(test):
    return any(fnmatch.fnmatchcase(test.partition("[")[0], p) for p in known_differences())


def shadowed(checkout, file, every, expression):
    """Return each test of a file with its difference. One process for all would run out of maps."""
    with tempfile.TemporaryDirectory() as folder:  # Away from the checkout's own `pytensor`.
        for name in ("tests", "conftest.py"):
            Path(folder, name).symlink_to(checkout / name)
        log = Path(folder, "log")
        log.touch()
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parents[2]), folder]),
            "PYTENSOR_FLAGS": FLAGS,
            "JAXLINKER_CACHE_DIR": "",
            "PYTHONDONTWRITEBYTECODE": "1",
            "SHADOW_LOG": str(log),
            "SHADOW_EVERY": str(every),
        }
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "shadow",
            "-q",
            "--tb=line",
            "-k",
            expression,
        ]
        run = subprocess.run([*command, file], cwd=folder, env=env, capture_output=True, text=True)
        rows = [json.loads(line) for line in log.read_text().splitlines()]
    if run.returncode not in (0, 1, 5) or not run.stdout:  # Passed, failed, and none chosen.
        rows.append(
            [file, f"pytest ended with {run.returncode}: {(run.stdout + run.stderr)[-600:]}"]
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    parser.add_argument("paths", nargs="*", default=["tests"], help="files or folders in it")
    parser.add_argument("--every", type=int, default=1, metavar="K", help="take one test in K")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="as for pytest")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    roots = [checkout / path for path in options.paths]
    found = [p for root in roots for p in ([root] if root.is_file() else root.rglob("test_*.py"))]
    files = sorted(path.relative_to(checkout).as_posix() for path in found)
    agreeing = known = new = 0
    for file in (file for file in files if not file.startswith(LEFT_OUT)):
        for test, difference in shadowed(checkout, file, options.every, options.k):
            if difference is None:
                agreeing += 1
            elif is_known(test):
                known += 1
            else:
                new += 1
                print(f"{test}\n    {difference}", flush=True)
    print(f"{agreeing} tests agree, {known} differ as listed, and {new} differ otherwise")
    return new > 0 or agreeing + known == 0


if __name__ == "__main__":
    sys.exit(main())
