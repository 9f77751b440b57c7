"""Formats `doctor`'s report for the terminal."""

from typing import Any

FORMATS = {
    "error": "error {:.1e}",
    "ms": "{:.3g} ms",
    "tflops": "{:.3g} TFLOP/s",
    "share_of_peak": "{:.0%} of the peak",
    "gb_per_s": "{:.3g} GB/s",
    "speedup": "{:.2f}× the plain path",
    "seconds": "{:.1f} s",
    "gib": "{:.3g} GiB",
    "peak_gib": "{:.3g} GiB of tensors in a step",
    "planned_peak_gib": "{:.3g} planned",
    "reserved_gib": "{:.3g} reserved at most",
    "device_gib": "{:.3g} on the GPU",
    "host_gib": "{:.3g} GiB of the host's",
    "step_seconds": "{:.3g} s",
    "planned_seconds": "{:.3g} planned",
    "mfu": "{:.0%} MFU",
    "device_hours": "{:,.3g} device-hours for the whole run",
}


def report_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{report['ranks']} × {report['device']}; torch {report['torch']}"]
    findings = report["findings"]
    for finding in findings:
        figures = (FORMATS.get(n, n + " {:.3g}").format(v) for n, v in finding["figures"].items())
        verdict = "FAILED" if finding["problem"] else "skipped" if finding["skipped"] else "ok"
        details = "; ".join(part for part in (", ".join(figures), finding["note"]) if part)
        lines.append(f"{verdict:<8}{finding['name']:<28}{finding['problem'] or details}")
    if advice := dict.fromkeys(finding["advice"] for finding in findings if finding["advice"]):
        lines += ["what to set:", *(f"  {line}" for line in advice)]
    elif report["sound"] and "recipe" in report:
        lines.append(f"{report['recipe']} needs no change here")
    elif report["sound"]:
        lines.append("the defaults suit this machine")
    return lines
