"""Formats a plan for the terminal."""

from typing import Any


def as_flags(overrides: list[str]) -> str:
    return " ".join(f"--set {override}" for override in overrides)


def effect_on_results(changing: list[str]) -> str:
    if not changing:
        return "none of these changes the results"
    return f"of these, {', '.join(changing)} will change the results"


def plan_lines(plan: dict[str, Any]) -> list[str]:
    lines = [f"with {as_flags(plan['layout_changes'])}"] if plan["layout_changes"] else []
    if plan["largest_bucket"]:
        sizes = (override.rpartition(".")[2] for override in plan["largest_bucket"])
        lines.append(f"as if every step had the data's largest bucket: {', '.join(sizes)}")
    kinds = next(iter(plan["roles_gib"].values()))
    lines.append(f"{'GiB per GPU':<14}" + "".join(f"{kind:>11}" for kind in kinds))
    for role, state in plan["roles_gib"].items():
        lines.append(f"{role:<14}" + "".join(f"{size:>11.2f}" for size in state.values()))
    for label, key in (("text encoder", "text_encoder_gib"), ("VAE, decoding", "decoder_gib")):
        if plan[key]:
            lines.append(f"{label:<14}{plan[key]:>11.2f}")
    costs = (f"{tflop:,.4g} TFLOP as {name}" for name, tflop in plan["tflop_per_video"].items())
    return [*lines, f"sampling a video: {', '.join(costs)}", *verdict(plan)]


def verdict(plan: dict[str, Any]) -> list[str]:
    """Say whether the job fits. Host memory and time are shown only for settings that do."""
    peak = f"{_peak_line(plan)}, of {plan['device_gib']:g}"
    if plan["fits"]:
        lines = [f"{peak}: it fits", *_cost_lines(plan, plan["mfu"])]
        if plan["room_for"]:
            lines.append(f"there is room to save gathers with {as_flags(plan['room_for'])}")
            lines.append(f"  and it then needs {plan['needed_gib_if_gathered']:.1f} GiB of a GPU")
        return lines
    problem, other_ways = f"{peak}: it does not fit", plan["other_ways"]
    if limit := plan["host_limit_gib"]:
        problem = f"{peak}; host: {plan['host_gib']:.0f} GiB, of {limit:g}: it does not fit"
        other_ways = ["more host memory", *other_ways]
    if not plan["remedy"]:
        return [problem, f"no setting makes it fit: it needs {'; or '.join(other_ways)}"]
    costs = [_peak_line(plan["with_remedy"]), *_cost_lines(plan["with_remedy"], plan["mfu"])]
    changes = effect_on_results(plan["changes_results"])
    lines = [problem, f"it fits with {as_flags(plan['remedy'])}"]
    return lines + [f"  {line}" for line in (changes, *costs)]


def _peak_line(needs: dict[str, Any]) -> str:
    return f"peak: {needs['peak_gib']:.1f} GiB of tensors, {needs['needed_gib']:.1f} with overheads"


def _cost_lines(needs: dict[str, Any], mfu: float) -> list[str]:
    lines = [
        f"host: {needs['host_gib']:.0f} GiB of memory for each GPU",
        f"work: {needs['tflop_per_step_per_sample']:,.5g} TFLOP per step and sample",
        f"time: {needs['seconds_per_step']:.3g} s per step and {needs['gpu_hours']:,.1f} "
        f"GPU-hours, at {mfu:.0%} MFU",
    ]
    if needs["seconds_transferring"]:
        lines.append(
            f"  {needs['seconds_transferring']:.3g} s of a step wait for the host's copies"
        )
    if needs["seconds_offloading"]:
        lines.append(f"  {needs['seconds_offloading']:.3g} s of a step add up offloaded gradients")
    return lines
