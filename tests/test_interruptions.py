"""Every command that writes is killed, stopped or left without room, and then repeated.

FVTRAIN_TRIALS=300 sets the number of trials, and FVTRAIN_SEED draws other ones.
"""

import hashlib
import json
import os
import random
import re
import shutil
from functools import cache
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path

import av
import pytest

from fvtrain import Checkpoint
from fvtrain.formats.shards import Shards
from helpers import flags, quick, read_log
from interruptions import KINDS, Fault, run_command
from local_hub import serving
from made_data import noise_clip, write_clip
from shallow import one_block
from tiny_pipeline import save_pipeline

pytestmark = pytest.mark.slow

SAVES = ("checkpoint={every=1, keep=1, weights_every=2}", "run.global_batch=1")
WATCHED = (
    "plugins.validation={enabled=true, every=2, prompts=['a red disc moving up']}",
    "plugins.before_after={enabled=true, samples=48}",
)
TUNING = [one_block("finetune"), *flags(quick(*SAVES))]
STREAMING = [one_block("long_tuning")]
PROMPTS = ["--prompt", "a red disc moving up", "--prompt", "a blue ring moving left"]
SMALL = ["--model", "./pipeline", "--height", 32, "--width", 32, "--frames", 5]
ONE_GPU = ["--nodes", 1, "--gpus-per-node", 1, "--no-plan"]
OUT = ["--output", "out"]
COMMANDS = {
    "train": [*TUNING, "--from", "run", "--set", "plugins.lora.rank=2", "--auto-resume", *OUT],
    "train and watch": [*TUNING, *flags(WATCHED), "--auto-resume", *OUT],
    "resume": ["resume", "run"],
    "consolidate": ["consolidate", "run/checkpoint_step_00001"],
    "export": ["export", *STREAMING, *OUT],
    "export to comfy": ["export", "run", "--format", "comfy", *OUT],
    "sample": ["sample", *STREAMING, *PROMPTS, *OUT],
    "sample a long video": ["sample", *STREAMING, *PROMPTS, "--frames", 40, *OUT],
    "sample for VBench": ["sample", *STREAMING, *PROMPTS, "--vbench", *OUT],
    "eval": ["eval", "run", "--samples", 48],
    "report": ["report", "run", "--output", "out/report.html"],
    "preprocess": ["preprocess", "clips", *SMALL, *OUT],
    "teacher-videos": ["teacher-videos", one_block("dmd"), "--prompts", "prompts.txt", *OUT],
    "import": ["import", "config.yaml", "--output", "out/recipe.toml"],
    "recipes": ["recipes", "dmd", "--output", "out/recipe.toml"],
    "submit": ["submit", *TUNING, "--from", "run", *ONE_GPU, *OUT],
    "fetch": ["fetch", "wan/finetune", "--set", "plugins.wan.model=lab/tiny"],
    "sweep": ["sweep", *TUNING, "--seeds", 2, "--jobs", 1, "--samples", 48, *OUT],
    "doctor": ["doctor", *TUNING, *OUT],
}
SELF_FORCING = "trainer: score_distillation\ndistribution_loss: dmd\ndenoising_step_list: [1000]"
TRIALS = int(os.environ.get("FVTRAIN_TRIALS", "8"))
SEED = int(os.environ.get("FVTRAIN_SEED", "0"))
if TRIALS >= 100:  # it trains five stages
    COMMANDS["remake-nano"] = ["remake-nano", *flags(["run.steps=21", "run.global_batch=1"]), *OUT]
# Times, and the checksum of a file that holds some.
TIMED = rb'"(\w*second\w*|scores.json)": [^,}\s]+'
FINISHED = "is not empty|is never replaced"  # a command may have ended before the fault


def test_every_command_that_writes_is_here():
    tried = {arguments[0] for arguments in COMMANDS.values()}
    untried = set(entry_points(group="fvtrain.commands").names) - tried
    assert untried - {"remake-nano"} == {"check", "plan", "play", "plugins"}


class Workplace:
    """A folder with every command's inputs. It always has one path, as results may hold that."""

    def __init__(self, root, hub):
        self.path, self.inputs, self.hub = root / "work", root / "inputs", hub
        (self.path / "bin").mkdir(parents=True)
        (self.path / "bin/sbatch").write_text("#!/bin/sh\necho 1\n")
        (self.path / "bin/sbatch").chmod(0o755)
        (self.path / "prompts.txt").write_text("\n".join(PROMPTS[1::2]))
        (self.path / "config.yaml").write_text(SELF_FORCING)
        save_pipeline(self.path / "pipeline", transformer={"num_layers": 1})
        shutil.copytree(self.path / "pipeline", root / "hub/lab/tiny")
        for number in range(5):
            write_clip(self.path / f"clips/{number}.mp4", noise_clip(number, 5, 32, 32))
            (self.path / f"clips/{number}.txt").write_text(f"clip {'abcde'[number]}")
        stopped = [*TUNING, "--set", "checkpoint.keep=2", "--stop-after", 2, "--output", "run"]
        self.run_well(stopped)
        self.before = contents(self.path)
        shutil.copytree(self.path, self.inputs, symlinks=True)
        self.unbroken = cache(self._unbroken)

    def reset(self):
        shutil.rmtree(self.path)
        shutil.copytree(self.inputs, self.path, symlinks=True)

    def run(self, arguments, fault=None):
        return run_command(self.path, arguments, self.hub, fault)

    def run_well(self, arguments):
        outcome = self.run(arguments)
        assert outcome.status == 0, outcome.printed
        return outcome

    def _unbroken(self, name):
        self.reset()
        return self.run_well(COMMANDS[name]).operations, contents(self.path)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    root = tmp_path_factory.mktemp("interruptions")
    with serving(root / "hub") as hub:
        yield Workplace(root, hub.address)


def contents(folder):
    """Each file's content, without the times in it. Every checkpoint must pass its checksums."""
    for checkpoint in folder.glob("*/[cw]*/checksums.json"):
        Checkpoint(checkpoint.parent).verify()
    files = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    names = (path.relative_to(folder) for path in files)
    return {str(name): content(folder / name) for name in names if matters(folder, name)}


def matters(folder, name):
    if name.parts[0] == "cache":  # the Hub's library leaves drafts beside what it reads
        return name.parts[2:3] in [("refs",), ("snapshots",)] or re.fullmatch(r"\w{40}", name.name)
    # A kill can leave an empty lock file, which locks nothing.
    return not name.name.endswith(".lock") or (folder / name).read_bytes()


def content(path):
    if path.is_symlink():
        return path.readlink()
    if any(part.startswith(".") for part in path.parent.parts):
        return "a draft"
    if path.name == "console.log":
        return "what a sweep's run has printed"
    if path.name == "train_log.jsonl":
        return read_log(path.parent)
    if path.name == "checksums.json":
        return sorted(json.loads(path.read_bytes()))
    if path.suffix in (".json", ".jsonl"):
        return digest(re.sub(TIMED, b"", path.read_bytes()))
    if path.suffix == ".distcp":
        return "as its index reads it"
    if path.name == ".metadata":
        shards = Shards(path.parent)
        tensors = shards.tensors({key: key for key in shards.index.state_dict_metadata})
        return {key: digest(tensor.clone().numpy().tobytes()) for key, tensor in tensors.items()}
    return digest(path.read_bytes())


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def differing(first, second):
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))


def trials():
    """Each command meets each kind of fault once, before any pair comes again."""
    pairs = list(product(COMMANDS, KINDS))
    random.Random(SEED).shuffle(pairs)
    return [(*pairs[trial % len(pairs)], trial) for trial in range(TRIALS)]


@pytest.mark.parametrize(("name", "kind", "trial"), trials())
def test_an_interrupted_command_loses_nothing_and_can_be_repeated(workplace, name, kind, trial):
    operations, unbroken = workplace.unbroken(name)
    fault = Fault.draw(random.Random(f"{SEED} {trial}"), kind, operations)
    workplace.reset()

    broken = workplace.run(COMMANDS[name], fault)
    print(name, fault, broken.status, broken.printed)
    assert "Traceback" not in broken.printed
    if kind == "full disk" and broken.status:
        assert re.search("[Nn]o space left|File too large", broken.printed)
    for path, before in workplace.before.items():
        if unbroken.get(path) == before:
            assert content(workplace.path / path) == before, path
    if broken.status == 0 and kind == "full disk":
        assert differing(contents(workplace.path), unbroken) == []
    if name.startswith(("sample", "eval")) and contents(workplace.path) == unbroken:
        return  # it had finished, and would now add a second result

    repeated = workplace.run(COMMANDS[name])
    assert repeated.status == 0 or re.search(FINISHED, repeated.printed), repeated.printed
    for part in workplace.path.glob("out/*.part.mp4"):  # what was made of a long video is kept
        with av.open(part) as video:
            assert list(video.decode())
        part.unlink()
    assert differing(contents(workplace.path), unbroken) == []


@pytest.mark.parametrize(
    "name", sorted(COMMANDS.keys() - {"resume", "consolidate", "eval", "fetch", "doctor"})
)
def test_no_command_replaces_a_file_that_it_did_not_make(workplace, name):
    """The user has a file where the command would write. FVTRAIN_TRIALS tries more of those."""
    _, unbroken = workplace.unbroken(name)
    made = [Path(path) for path in unbroken.keys() - workplace.before.keys()]
    places = sorted({Path(*path.parts[:3]) for path in made if path.parts[0] == "out"})
    random.Random(SEED).shuffle(places)
    for place in places[: 1 + TRIALS // 30]:
        workplace.reset()
        (workplace.path / place).parent.mkdir(parents=True)
        (workplace.path / place).write_text("a week of work")
        outcome = workplace.run(COMMANDS[name])
        assert outcome.status in (0, 2) and "Traceback" not in outcome.printed, (
            place,
            outcome.printed,
        )
        assert (workplace.path / place).read_bytes().startswith(b"a week of work"), place
