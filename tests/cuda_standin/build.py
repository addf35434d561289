"""Builds stand-ins for NVIDIA's libraries, on which a CUDA wheel of torch runs with no GPU.

torch's real caching allocator runs on them. The C files here have the functions that must give an
answer; every other function that torch imports does nothing and reports success.

    python build.py FOLDER
    PYTHONPATH=FOLDER LD_LIBRARY_PATH=FOLDER python job.py
"""

import importlib.util
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent

SOURCES = {
    "libcuda": ["driver.c", "driver_memory.c", "books.c"],
    "libcudart": ["runtime.c", "runtime_work.c"],
    "libnvidia-ml": ["nvml.c", "books.c"],
    "libcublas": ["math.c", "books.c"],
    "libcublasLt": ["math.c", "books.c"],
    "libcudnn": ["math.c", "books.c"],
}

# Where a function belongs whose import names no version.
PREFIXES = {
    "cuFile": "libcufile",
    "cusparseLt": "libcusparseLt",
    "nccl": "libnccl",
    "nvshmem": "libnvshmem_host",
    "nvml[A-Z]": "libnvidia-ml",
    "cu[A-Z]": "libcuda",
}


@dataclass
class Library:
    functions: set[str] = field(default_factory=set)
    version: str | None = None


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def stem_of(soname: str) -> str:
    return soname.split(".")[0]


def survey(torch_libraries: Path) -> dict[str, Library]:
    """What torch wants from each of NVIDIA's libraries, by soname."""
    sonames = {"libcuda.so.1", "libnvidia-ml.so.1"}
    imports: set[str] = set()
    for path in torch_libraries.glob("*.so"):
        dynamic = output_of("readelf", "--dynamic", path)
        sonames.update(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", dynamic))
        imports.update(output_of("nm", "-Du", "--format=just-symbols", path).split())
    # These are looked up by name at run time, so they show only as strings.
    allocator = (torch_libraries / "libc10_cuda.so").read_bytes().decode("latin-1")
    imports.update(re.findall(r"(?<=\0)(?:nvml|cu)[A-Z]\w+(?=\0)", allocator))
    imports.update(["nvmlInit", "nvmlShutdown"])

    by_stem: defaultdict[str, Library] = defaultdict(Library)
    for name, _, version in (symbol.partition("@") for symbol in imports):
        guesses = (stem for prefix, stem in PREFIXES.items() if re.match(prefix, name))
        library = by_stem[stem_of(version) if version.startswith("lib") else next(guesses, "")]
        library.functions.add(name)
        library.version = version or library.version
    theirs = (soname for soname in sonames if not (torch_libraries / soname).exists())
    return {soname: by_stem[stem_of(soname)] for soname in theirs}


def compile_library(soname: str, library: Library, headers: Path, folder: Path) -> None:
    generated = folder / "generated" / stem_of(soname)
    generated.mkdir(parents=True, exist_ok=True)
    idle = (
        f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in library.functions
    )
    (generated / "idle.c").write_text("".join(idle))
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Werror", "-shared", "-fPIC"]
    # As in NVIDIA's libraries, a call within one never goes through a preloaded hook.
    flags += ["-Wl,-Bsymbolic", f"-Wl,-soname,{soname}", f"-I{HERE}/include", f"-isystem{headers}"]
    if library.version:
        (generated / "versions").write_text(f"{library.version} {{ global: *; }};\n")
        flags.append(f"-Wl,--version-script={generated}/versions")
    sources = [HERE / name for name in SOURCES.get(stem_of(soname), [])]
    output_of(
        "cc", *flags, *sources, generated / "idle.c", "-ldl", "-pthread", "-o", folder / soname
    )


def main() -> None:
    torch = importlib.util.find_spec("torch")
    if len(sys.argv) != 2 or torch is None or torch.origin is None:
        sys.exit("usage: python build.py FOLDER, with the Python that has torch")
    folder, package = Path(sys.argv[1]).resolve(), Path(torch.origin).parent
    header = next(package.parent.glob("nvidia/*/include/cuda_runtime_api.h"), None)
    if header is None:
        sys.exit("the stand-in needs a CUDA wheel of torch and NVIDIA's runtime wheel beside it")
    for soname, library in survey(package / "lib").items():
        compile_library(soname, library, header.parent, folder)
    shutil.copy(HERE / "sitecustomize.py", folder)


if __name__ == "__main__":
    main()
