"""Which Full a Predictor was trained on. With another, it runs, and gives worse videos."""

import json
from copy import copy
from pathlib import Path
from typing import cast

import torch

from fvtrain import Download, Role, Run, UsageError, fingerprint
from fvtrain_plugins.api import (
    LoadedModel,
    as_type,
    header_of,
    load_start,
    read_metadata,
    read_tensors,
)

# The Predictor that ships with nano is older than these headers, and old runs need it unchanged.
_SHIPPED = {
    "72825a446bfc6c01": {
        "full_fingerprints": '["e0d3fd3d453b884f"]',
        "full_source": "fvtrain_plugins:nano/weights/self_forcing_dmd.pt",
    }
}


def record(fingerprints: list[str], source: str) -> dict[str, str]:
    """For a Predictor's header. A Full that learns has a raw and an averaged form."""
    return {"full_fingerprints": json.dumps(fingerprints), "full_source": source}


def fingerprints_of(run: Run, full: LoadedModel) -> list[str]:
    """Full's own, then, if it learned as an adapter, that of the adapter's file."""
    found = [fingerprint(full.merged(), run.ranks)]
    top = full.start.layers[-1:]
    if full.overlays and "student_step" in header_of(top[0].path):
        found.append(fingerprint(read_tensors(top[0].path), run.ranks))
    return found


def check_pair(run: Run, predictor: Path, own: list[str], source: str, strict: bool) -> bool:
    """True if it was trained on the Full with the fingerprints `own`. `strict` refuses another."""
    header = read_metadata(predictor)
    if "full_fingerprints" not in header:
        header = _SHIPPED.get(fingerprint(read_tensors(predictor), run.ranks), {})
    if not header:
        return False
    trained_on = json.loads(header["full_fingerprints"])
    if {*trained_on} & {*own}:
        return True
    problem = (
        f"the Predictor {predictor} was trained on the Full {header['full_source']} "
        f"(fingerprint {trained_on[-1]}), but here Full is {source} (fingerprint {own[0]})"
    )
    if strict:
        raise UsageError(
            f"{problem}. Pass --from with a run of predictor_v4_stage1 on this Full. "
            "If you mean it, --set plugins.predictor_v4.allow_other_full=true"
        )
    run.note(f"warning: {problem}")
    return False


def check_alone(run: Run, predictor: Path, role: Role) -> None:
    """A strict `check_pair` in one process, for a job of any size."""
    listings = run.implementers("downloads").values()
    needed = (cast(list[Download] | None, listing()) or [] for listing in listings)
    if not all(download.cached() for downloads in needed for download in downloads):
        return
    full = load_start(run, role)
    alone = copy(run)
    alone.ranks = run.ranks.alone()
    check_pair(alone, predictor, fingerprints_of(alone, full), full.blueprint.source, strict=True)


def header_for_export(
    run: Run, predictor: Path, full: LoadedModel, dtype: torch.dtype | None, strict: bool
) -> dict[str, str]:
    """Its own header. If it was trained on `full`, that also names the form in which Full goes."""
    header, own = read_metadata(predictor), fingerprints_of(run, full)
    if not check_pair(run, predictor, own, full.blueprint.source, strict):
        return header
    known = json.loads(header.get("full_fingerprints", "[]"))
    source = header.get("full_source", full.blueprint.source)
    if dtype == torch.float16:  # bf16 rounds those values differently
        own = [fingerprint(as_type(full.merged(), dtype), run.ranks)]
    return header | record(list(dict.fromkeys([*known, own[0]])), source)
