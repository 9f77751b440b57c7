"""Fingerprints of encoders and vocabularies, which a dataset records to know what encoded it."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from fvtrain_plugins.weights.files import read_tensors

FINGERPRINTED_VALUES = 2**16  # of each tensor, so that some 50 MB of UMT5's 23 GB are read
NOT_FOR_ENCODING = re.compile(r"decoder\.|post_quant_conv|lm_head|visual_projection")


def fingerprint_of_encoder(folder: Path) -> str | None:
    """Hash the weights, ignoring names, sharding, tied copies and a cast to bf16."""
    digests = set()
    for path in folder.glob("*.safetensors"):
        if "." in path.stem:  # a variant, such as model.fp16, is not loaded
            continue
        for name, tensor in read_tensors(path).items():
            if not NOT_FOR_ENCODING.match(name) and "position_ids" not in name:
                values = tensor.flatten()[:FINGERPRINTED_VALUES].bfloat16().float()
                digests.add(hashlib.sha256(values.numpy().tobytes()).hexdigest())
    return _digest(sorted(digests))


def fingerprint_of_vocabulary(ids: Mapping[str, int]) -> str | None:
    return _digest(sorted(ids, key=ids.__getitem__))


def _digest(contents: list[str]) -> str | None:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16] if contents else None
