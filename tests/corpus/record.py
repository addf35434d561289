"""Records traces.tar.xz, the corpus on which test_corpus.py checks verdicts.

Usage: record.py FOLDER_WITH_THE_BINARIES. It needs root, to hide this machine's paths and name.
The traces share one archive, because most of each is the same import of torch.
"""

import json
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = Path("/mnt")


def jobs() -> dict[str, list[str]]:
    """The arguments of each job, by the name of its trace."""
    cases = json.loads((HERE.parent / "workloads/cases/cases.json").read_text())["cases"]
    found = {}
    for case in cases:
        script = f"tests/workloads/cases/{case['file']}"
        cure = [] if case["expect"] == "healthy" else ["--fixed"]
        found[f"healthy-{case['file'][:-3]}"] = [script, *cure]
    found["graph-beside-a-blas-buffer"] = ["tests/workloads/cases/metric_sum_keeps_graph.py"]
    unrehearsed = (HERE.parent / "jobs/unrehearsed.py").read_text()
    for name in re.findall(r"^def (\w+)\(\):", unrehearsed, re.MULTILINE):
        found[name] = ["tests/jobs/unrehearsed.py", name]
    return found


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, mode=0o644, deep=False)


def main(build: Path) -> None:
    hide = f'hostname corpus && mount --bind "$0" {CHECKOUT} && mount --bind "$1" /opt && shift'
    namespace = ["unshare", "--mount", "--uts", "sh", "-c", f'{hide} && cd {CHECKOUT} && exec "$@"']
    namespace += [str(HERE.parents[1]), sys.base_prefix]
    memanalyze = CHECKOUT / build.resolve().relative_to(HERE.parents[1]) / "memanalyze"
    variables = {
        "PATH": "/opt/bin:/usr/bin:/bin",
        "LD_LIBRARY_PATH": "/opt/lib",
        "PYTHONPATH": str(
            CHECKOUT / Path(sysconfig.get_path("purelib")).relative_to(HERE.parents[1])
        ),
        "OMP_NUM_THREADS": "1",
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(HERE / "traces.tar.xz", "w:xz", preset=9) as archive,
    ):
        for name, arguments in jobs().items():
            trace = f"{folder}/{name}.bin"
            command = [str(memanalyze), "run", "-o", trace, "--", "python3", *arguments]
            subprocess.run([*namespace, *command], env=variables, check=True)
            archive.add(trace, f"{name}.bin", filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
