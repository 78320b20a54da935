"""`jaxcca bench` with its defaults.

python -m benchmarks own-device
"""

import json
import sys

from benchmarks.common import measure, print_table


def main() -> None:
    report, rows = json.loads(measure(["bench", "--json"])[2]), []
    if report["busy"]:
        sys.exit("the machine was busy")
    for job in report["jobs"]:
        forms = {"share": ".0%", "times_bare": ".2f"}
        optional = (format(job[key], form) if job[key] else "" for key, form in forms.items())
        speed = f"{job['per_second']:,.{job['per_second'] < 1000:d}f} {job['unit']}"
        rows.append([job["job"], speed, f"{job['first_call_extra_s']:.1f}", *optional, f"{job['peak_gb']:.1f}"])
    rows.append(["best product rate", f"{report['gflops']:,.0f} GFLOP", "", "", "", ""])
    print_table(["job", "a second", "compile, s", "share of rate", "× bare", "peak, GB"], rows)


if __name__ == "__main__":
    main()
