"""Fills in what the Predictor's files of earlier releases lack."""

from pathlib import Path

from fvtrain_plugins.api import header_of

# Nano's v4 Predictor does not name its Full, and stored runs need that file unchanged.
# These are its missing header entries, by the fingerprint of its tensors.
SHIPPED_PAIRS = {
    "72825a446bfc6c01": {
        "full_fingerprints": '["e0d3fd3d453b884f"]',
        "full_source": "fvtrain_plugins:nano/weights/self_forcing_dmd.pt",
    }
}


def read_header(path: Path) -> dict[str, str]:
    """Return a Predictor's header. A file that names no design is from before the refiner."""
    return {"design": "v4", "noise_share": "1.0"} | header_of(path)
