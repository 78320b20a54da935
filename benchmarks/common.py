"""What the benchmarks share: the data folder, the machine's name, timers, and Markdown tables."""

import itertools
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

COMMAND = [sys.executable, "-m", "jaxcca"]


def data_folder(name: str) -> Path:
    folder = Path(os.environ.get("JAXCCA_DATA", "data"), name)
    if not folder.is_dir():
        sys.exit(f"{folder} does not exist; set JAXCCA_DATA to the folder that holds {name}/")
    return folder


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = found[1] if found else platform.processor()
    return f"{cpu}, {os.cpu_count()} cores; jax {jax.__version__} on {jax.devices()[0].device_kind}"


def seconds(function: Callable, *arguments: object) -> float:
    time.sleep(0.3)  # let the last library's threads stop spinning
    begun = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - begun


def measure(arguments: list, command: list = COMMAND, cache: Path | None = None) -> tuple[float, float, str]:
    """A command's seconds, its peak memory in GB, and its output. With no `cache`, it must compile everything."""
    begun = time.perf_counter()
    with tempfile.TemporaryDirectory() as empty:
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache or empty)}
        with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, encoding="utf-8", env=settings) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return time.perf_counter() - begun, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)
