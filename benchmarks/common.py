"""What the benchmarks share: the data folder, the machine's name, timers, and tables."""

import datetime
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

import jax

from benchmarks import results

COMMAND = [sys.executable, "-m", "jaxcca"]


def data_folder(name: str) -> Path:
    folder = Path(os.environ.get("JAXCCA_DATA", "data"), name)
    if not folder.is_dir():
        sys.exit(f"{folder} does not exist; set JAXCCA_DATA to the folder that holds {name}/")
    return folder


def machine() -> str:
    text = info.read_text() if (info := Path("/proc/cpuinfo")).exists() else ""
    name, family = (re.search(rf"{key}\s*: (.*)", text) for key in ("model name", "cpu family"))
    cpu = f"{name[1]} (family {family[1]})" if name and family else platform.processor()
    device = "" if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind} and "
    versions = [f"{name} {metadata.version(name)}" for name in ("jax", "torch", "cca-zoo") if _has(name)]
    return f"{device}{os.cpu_count()} cores of {cpu}, with {', '.join(versions)}"


def _has(library: str) -> bool:
    return importlib.util.find_spec(library.replace("-", "_")) is not None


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


def print_table(header: list[str], rows: Iterable[list[str]], part: str = "", device: str | None = None) -> None:
    """Each row is printed and recorded as it comes. `part` names a benchmark's other tables."""
    table = {"machine": device or machine(), "date": str(datetime.date.today()), "header": header, "rows": []}
    print(table["machine"], "", results.markdown(header), results.markdown(["---"] * len(header)), sep="\n", flush=True)
    for row in rows:
        print(results.markdown(row), flush=True)
        table["rows"].append(row)
        results.record(part, table)
    print()
