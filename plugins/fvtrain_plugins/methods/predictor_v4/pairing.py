"""Which Full a Predictor was trained on. With another, it runs, and gives worse videos."""

import json
from pathlib import Path

import torch

from fvtrain import Run, fingerprint
from fvtrain_plugins.api import Loaded, as_type, header_of, read_metadata, read_tensors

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


def fingerprints_of(run: Run, full: Loaded) -> list[str]:
    """Full's own, then, if it learned as an adapter, that of the adapter's file."""
    found = [fingerprint(full.merged(), run.ranks)]
    top = full.start.layers[-1:]
    if full.overlays and "student_step" in header_of(top[0].path):
        found.append(fingerprint(read_tensors(top[0].path), run.ranks))
    return found


def check_pair(run: Run, predictor: Path, own: list[str], source: str) -> bool:
    """Warn unless it was trained on the Full with the fingerprints `own`. True if it was."""
    header = read_metadata(predictor)
    if "full_fingerprints" not in header:
        header = _SHIPPED.get(fingerprint(read_tensors(predictor), run.ranks), {})
    if not header:
        return False
    trained_on = json.loads(header["full_fingerprints"])
    if {*trained_on} & {*own}:
        return True
    run.note(
        f"warning: the Predictor {predictor} was trained on the Full {header['full_source']} "
        f"(fingerprint {trained_on[-1]}), but here Full is {source} (fingerprint {own[0]})"
    )
    return False


def header_for_export(
    run: Run, predictor: Path, full: Loaded, dtype: torch.dtype | None = None
) -> dict[str, str]:
    """Its own header. If it was trained on `full`, that also names the form in which Full goes."""
    header, own = read_metadata(predictor), fingerprints_of(run, full)
    if not check_pair(run, predictor, own, full.blueprint.source):
        return header
    known = json.loads(header.get("full_fingerprints", "[]"))
    source = header.get("full_source", full.blueprint.source)
    if dtype == torch.float16:  # bf16 rounds those values differently
        own = [fingerprint(as_type(full.merged(), dtype), run.ranks)]
    return header | record(list(dict.fromkeys([*known, own[0]])), source)
