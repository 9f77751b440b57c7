"""UMT5, as transformers loads it, or in less memory: in fp8, or streamed from the host."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from fvtrain import UsageError
from fvtrain.roles.fp8 import store_in_fp8
from fvtrain.roles.placement import check_fit, fill, named_tensors
from fvtrain.roles.streaming import BlockStream
from fvtrain_plugins.protocols.abilities import TextEncoder
from fvtrain_plugins.weights.files import read_folder, read_tensors
from fvtrain_plugins.weights.mapping import one_tensor_at_a_time
from fvtrain_plugins.weights.pretrained import load_pretrained
from fvtrain_plugins.weights.quantised import FP8

TextPlace = Literal["device", "cpu", "streamed"]
Encode = Callable[[list[int]], Tensor]  # a prompt's tokens to [tokens, width]

XXL_WIDTH, XXL_BLOCKS = 4096, 24
XXL_BLOCK_PARAMETERS, XXL_TABLE_PARAMETERS = 4.63e9, 1.05e9
TABLES = ("shared.weight", "encoder.embed_tokens.weight")  # two names of the one token embedding
# Prompts are not padded, and cuDNN's attention would make a new plan for each length.
ATTENTION = {"attn_implementation": "eager"}


def size_of_xxl(place: TextPlace, in_fp8: bool) -> TextEncoder:
    size = XXL_BLOCK_PARAMETERS * (1 if in_fp8 else 2)
    if place == "streamed":
        return TextEncoder(size, on_host=True, on_device=2 * size / XXL_BLOCKS)
    return TextEncoder(size + (0 if in_fp8 else 2 * XXL_TABLE_PARAMETERS), on_host=place == "cpu")


def load_text_encoder(folder: Path, device: torch.device, place: TextPlace, in_fp8: bool) -> Encode:
    dtype = torch.bfloat16 if device.type == "cuda" else None
    device = torch.device("cpu") if place == "cpu" else device
    if in_fp8 or place == "streamed" or _holds_fp8(folder):
        return _lean_encoder(folder, device, dtype or torch.float32, place == "streamed", in_fp8)
    from transformers import UMT5EncoderModel

    # Straight to its device, or each rank of a node would first build 11 GB on the host.
    placement = {"device_map": device} if device.type == "cuda" else {}
    model = load_pretrained(
        UMT5EncoderModel, folder, dtype=dtype or "auto", **ATTENTION, **placement
    )

    def encode(tokens: list[int]) -> Tensor:
        ids = torch.tensor([tokens]).to(device, non_blocking=True)
        hidden: Tensor = model(ids).last_hidden_state[0]
        return hidden

    return encode


def _holds_fp8(folder: Path) -> bool:
    """transformers would read such weights without their scales."""
    files = (path for path in folder.glob("*.safetensors") if "." not in path.stem)
    try:
        return any(t.dtype in FP8 for path in files for t in read_tensors(path).values())
    except UsageError:  # the loader names the damage
        return False


def _lean_encoder(
    folder: Path, device: torch.device, dtype: torch.dtype, streamed: bool, in_fp8: bool
) -> Encode:
    """Load a tensor at a time. The token embedding, a fifth of the model, stays in its file."""
    from transformers import UMT5Config, UMT5EncoderModel

    config = UMT5Config.from_pretrained(folder, local_files_only=True, **ATTENTION)
    with torch.device("meta"):
        model = UMT5EncoderModel(config).encoder.to(dtype).eval().requires_grad_(False)
    del model.embed_tokens
    with one_tensor_at_a_time():
        stored = read_folder(folder)
    weights = {
        name: stored[f"encoder.{name}"]
        for name in named_tensors(model)
        if f"encoder.{name}" in stored
    }
    check_fit(named_tensors(model), weights, str(folder))
    table = next((stored[name] for name in TABLES if name in stored), None)
    if table is None:
        raise UsageError(f"{folder} lacks the weights {TABLES[0]}")

    if in_fp8:
        layers = {path: layer for path, layer in model.named_modules() if type(layer) is nn.Linear}
        weights = store_in_fp8(layers, weights, dtype)
    stream = BlockStream(model.block, exact=()) if streamed else None
    model.to_empty(device=device)
    if stream:
        stream.put_on_host(model, device, dtype)
    for name, tensor in named_tensors(model).items():
        fill(tensor, weights[name])

    def encode(tokens: list[int]) -> Tensor:
        rows = torch.cat([table[token : token + 1] for token in tokens]).to(dtype)
        inputs = rows[None].to(device, non_blocking=True)
        hidden: Tensor = model(inputs_embeds=inputs).last_hidden_state[0]
        return hidden

    return encode
