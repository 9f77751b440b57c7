import ctypes
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fvtrain

ROOT = Path(__file__).parents[1]
SMALL_RECIPES = sorted(path.stem for path in (ROOT / "recipes").glob("*.toml"))
MAIN = "predictor_v4_joint"
GLIDE = "fvtrain_plugins:nano/weights"
# For a Predictor's recipe: each older design, with its own world and weights.
V4, REFINER = (
    [
        f"plugins.nano.world={world}",
        f"plugins.wan.model={folder}",
        f"plugins.wan.roles.student.weights={folder}/self_forcing_dmd.pt",
        f"plugins.predictor_v4.init={folder}/predictor.safetensors",
    ]
    for world, folder in (("glide", GLIDE), ("swerve", "fvtrain_plugins:nano/swerve_weights"))
)
# For a DMD recipe: the example package's GAN term on the critic, and its loss with an EMA target.
OUTSIDE_LOSSES = [
    "plugins.prompts.enabled=false",
    "plugins.nano_videos={}",
    "plugins.hidden_gan={backbone='critic', layers=[0], weight=1.0}",
    "plugins.consistency={}",
    "plugins.ema={start=0, decay=0.5}",
]
# For counts of operators' FLOPs and memory: the CPU's form also multiplies some zeros.
PLAIN_FORM = "plugins.wan.operators=plain"
UNREPEATABLE = ("step_time_s", "peak_memory_gib", "peak_reserved_gib", "perf/")


def plugin(name, class_name):
    """The override that selects a class of `sample_plugins.py`."""
    return f"plugins.{name}.plugin_file={ROOT / 'tests' / 'sample_plugins.py'}:{class_name}"


def quick(*overrides):
    """Overrides that shrink a shipped recipe to a few small steps."""
    small = ["run.steps=3", "run.global_batch=4", "run.log_every=1"]
    observers = ("before_after", "validation", "collapse_watch")
    return [*small, *(f"plugins.{name}.enabled=false" for name in observers), *overrides]


def flags(overrides):
    return [part for override in overrides for part in ("--set", override)]


def train(recipe, output, *overrides, **options):
    return fvtrain.train(fvtrain.load_recipe(recipe, quick(*overrides)), output, **options)


def build(recipe, *overrides):
    """A run with its models loaded, before any step."""
    run = fvtrain.Run(fvtrain.load_recipe(recipe, quick(*overrides)))
    run.call("setup")
    return run


def read_log(folder):
    lines = Path(folder, "train_log.jsonl").read_text().splitlines()
    return [
        {
            name: value
            for name, value in json.loads(line).items()
            if not name.startswith(UNREPEATABLE)
        }
        for line in lines
    ]


def saved_weights(folder):
    files = sorted(Path(folder, "latest").glob("*.safetensors"))
    assert files
    return {f"{path.stem}/{name}": t for path in files for name, t in load_file(path).items()}


def snapshot(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def state_of(run, role):
    """A copy of all that an update of `role` changes."""
    state = dict(role.parameters)
    for name, parameter in role.parameters.items():
        slots = role.optimizer.state.get(parameter, {})
        state |= {f"{name}/{slot}": tensor for slot, tensor in slots.items()}
        state[f"{name}/ema"] = run.services["ema"].averages[role][name]
    return snapshot(
        state | {"schedule": torch.tensor([role.updates, *role.learning_rates().values()])}
    )


def identical(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def assert_same_run(first, second):
    assert read_log(first) == read_log(second)
    assert identical(saved_weights(first), saved_weights(second))


def assert_close_logs(first, second, tolerance=1e-4):
    for one, other in zip(read_log(first), read_log(second), strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            if isinstance(value, float):
                assert abs(value - other[name]) <= tolerance * abs(value), (name, one, other)
            else:
                assert value == other[name], name


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def malloc_bytes():
    """All that glibc has handed out. PyTorch's profiler would count mapped files too."""

    class Counts(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc")
    libc.mallinfo2.restype = Counts
    _, _, _, _, mapped, _, _, in_heap, _, _ = libc.mallinfo2().values
    return mapped + in_heap


def slope_along_gradient(objective, parameter, step):
    """By central differences. It should be the gradient's norm."""
    nudge, values = parameter.grad / parameter.grad.norm() * step, []
    for move in (1, -2):
        parameter.data += move * nudge
        values.append(objective().item())
    parameter.data += nudge
    return (values[0] - values[1]) / (2 * step)
