"""Which Full a Predictor was trained on. With another Full it runs, but gives worse videos."""

import json
from functools import cached_property
from pathlib import Path
from typing import cast

import torch

from fvtrain import Download, Role, Run, UsageError, fingerprint
from fvtrain_plugins.api import PREDICTOR, Export, header_of, load_start, read_tensors
from fvtrain_plugins.methods.predictor_v4.migrations import SHIPPED_PAIRS


def record(fingerprints: list[str], source: str) -> dict[str, str]:
    """Return the header entries that name Full. Its raw and EMA weights each have a fingerprint."""
    return {"full_fingerprints": json.dumps(fingerprints), "full_source": source}


class Pairing:
    """Loads a spare copy of Full, and compares Predictor files with it."""

    def __init__(self, run: Run, full: Role, *, one_process: bool = False) -> None:
        self.run, self.full = run, load_start(run, full)
        self.source = self.full.blueprint.source
        self._ranks = run.ranks.alone() if one_process else run.ranks

    @cached_property
    def fingerprints(self) -> list[str]:
        """Full's fingerprint and, if fvtrain trained it as an adapter, the adapter file's."""
        weights, top_file = [self.full.merged()], self.full.start.layers[-1:]
        if self.full.overlays and "student_step" in header_of(top_file[0].path):
            weights.append(read_tensors(top_file[0].path))
        return [fingerprint(tensors, self._ranks) for tensors in weights]

    def check(self, predictor: Path, strict: bool) -> bool:
        """Return whether the Predictor was trained on this Full. If not, `strict` raises."""
        header = header_of(predictor)
        if "full_fingerprints" not in header:
            header = SHIPPED_PAIRS.get(fingerprint(read_tensors(predictor), self._ranks), {})
        if not header:
            return False
        trained_on = json.loads(header["full_fingerprints"])
        if {*trained_on} & {*self.fingerprints}:
            return True
        problem = (
            f"the Predictor {predictor} was trained on the Full {header['full_source']} "
            f"(fingerprint {trained_on[-1]}), but here Full is {self.source} "
            f"(fingerprint {self.fingerprints[0]})"
        )
        if strict:
            key = ".".join(self.run.key_of(PREDICTOR, "allow_other_full"))
            raise UsageError(
                f"{problem}. Pass --from with a run of predictor_v4_stage1 on this Full. "
                f"If you mean it, --set {key}=true"
            )
        self.run.note(f"warning: {problem}")
        return False

    def header_for_export(self, predictor: Path, export: Export, strict: bool) -> dict[str, str]:
        """Return its header. For a matching pair, add the fingerprint of the exported Full."""
        header, exported = header_of(predictor), self.fingerprints[0]
        if not self.check(predictor, strict):
            return header
        if export.dtype == torch.float16:  # fingerprints are of bf16, which rounds these otherwise
            exported = fingerprint(export.converted(self.full.merged()), self._ranks)
        known = json.loads(header.get("full_fingerprints", "[]"))
        source = header.get("full_source", self.source)
        return header | record(list(dict.fromkeys([*known, exported])), source)


def check_if_downloaded(run: Run, predictor: Path, full: Role) -> None:
    """Check the pair strictly and in one process, unless some file has yet to be downloaded."""
    listings = run.implementers("downloads").values()
    needed = (cast(list[Download] | None, listing()) or [] for listing in listings)
    if all(download.cached() for downloads in needed for download in downloads):
        Pairing(run, full, one_process=True).check(predictor, strict=True)
