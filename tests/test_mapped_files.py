"""A rank asks the file system for its own rows of a weight file, as whole ranges of bytes."""

import io
import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from fvtrain.tensors.mapped_files import read_rows
from fvtrain_plugins.api import read_folder
from fvtrain_plugins.weights.files import read_file
from helpers import build
from processes import on_ranks
from shallow import shallow


class Recorded(io.FileIO):
    """Keeps what is read from any file that is opened without a buffer."""

    reads = []

    def readinto(self, buffer):
        count = super().readinto(buffer)
        self.reads.append(bytes(buffer[:count]))
        return count


def recording():
    Recorded.reads.clear()
    plain = Path.open

    def opened(path, mode="r", buffering=-1, *more, **named):
        return plain(path, mode, buffering, *more, **named) if buffering else Recorded(path)

    return patch.object(Path, "open", opened)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_the_bytes_that_are_read_are_those_of_the_rows(name):
    shared = torch.randn(20, 6)
    tensors = {"b": torch.randn(9, 5).bfloat16(), "a": shared[4:], "scalar": torch.tensor(1.0)}
    if name.endswith(".pt"):
        torch.save({"step": 3, "critic": {"a": torch.ones(7)}, "generator": tensors}, name)
    else:
        save_file(tensors, name)
    stored, _ = read_file(Path(name), preferred=["generator"])
    for key in "ab":
        with recording():
            rows = read_rows(stored[key], slice(2, 7))
        assert torch.equal(rows, tensors[key][2:7])
        assert Recorded.reads == [tensors[key][2:7].view(torch.uint8).numpy().tobytes()]


def test_an_edit_in_place_holds_and_so_does_a_file_that_is_gone():
    Path("model").mkdir()
    save_file({"weight": torch.ones(4, 2)}, "model/weights.safetensors")
    weight = read_folder(Path("model"))["weight"]
    weight[1].zero_()
    assert read_rows(weight, slice(0, 2)).tolist() == [[1, 1], [0, 0]]
    Path("model/weights.safetensors").unlink()
    assert read_rows(weight, slice(2, 4)).sum() == 4


def note_bytes_read(recipe):
    with recording():
        run = build(recipe)
    size = sum(weight.nbytes for weight in run.roles["student"].parameters.values())
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(sum(map(len, Recorded.reads)) / size))


@pytest.mark.slow
def test_each_of_two_ranks_reads_half_of_a_model():
    on_ranks(2, note_bytes_read, shallow("finetune"))
    shares = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(2)]
    assert sum(shares) == pytest.approx(1) and shares[0] == pytest.approx(0.5, abs=0.01)
