"""Trains nano's weights with the recipes in each world's folder. Glide's is `recipes/nano/`."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from fvtrain import Location, UsageError, load_recipe, train, write_file
from fvtrain_plugins.api import write_json
from fvtrain_plugins.nano import untrained
from fvtrain_plugins.nano.world import Name
from fvtrain_plugins.wan.files import save_self_forcing, save_transformer


def remake(world: Name, output: Path | None = None, overrides: Sequence[str] = ()) -> Path:
    """Run each stage that is not yet finished in `output`, and return the folder of the weights."""
    recipes = "nano" if world == "glide" else world
    work = (output or Path("runs", recipes)).expanduser().resolve()
    weights = work / ("weights" if world == "glide" else f"{world}_weights")
    if weights.exists() and not (work / "teacher" / "checkpoint_final").is_dir():
        raise UsageError(f"{weights} was not made by remake-nano; choose another --output")

    def stage(name: str, **paths: Path) -> dict[str, dict[str, Tensor]]:
        settings = {"plugins.wan.model": weights} | paths
        assignments = [
            f"{key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in settings.items()
        ]
        shipped = name if name == "world_model" else f"{recipes}/{name}"
        recipe = load_recipe(shipped, [*assignments, *overrides])
        run = train(recipe, work / name, resume="auto")
        if not (run.directory / "checkpoint_final").is_dir():
            run.note("that would finish this stage alone; for all, repeat the remake-nano command")
            raise KeyboardInterrupt
        models = {path.stem: load_file(path) for path in run.directory.glob("latest/*.safetensors")}
        if world == "weave" or name == "i2v_teacher":  # for the wheel's size
            return {role: {n: t.half() for n, t in model.items()} for role, model in models.items()}
        if world == "steer" and name == "self_forcing_dmd":  # bf16 compresses further
            return {"student_ema": {n: t.bfloat16() for n, t in models["student_ema"].items()}}
        return models

    student = "plugins.wan.roles.student.weights"
    start: Path = Location("fvtrain_plugins:nano/weights").path
    if world == "steer":
        start = Location("fvtrain_plugins:nano/swerve_weights").path
    elif world != "swerve":
        start = work / "untrained"
        tensors = untrained.for_glide() if world == "glide" else untrained.for_weave()
        _save_teacher(start, tensors, takes_an_image=world != "glide")
    trained = stage("teacher", **{"plugins.wan.model": start})
    _save_teacher(weights, trained["student"], takes_an_image=world != "glide")

    trained = stage("causal_init")
    save_self_forcing(weights / "causal_init.pt", {"generator": trained["student"]})

    causal = weights / "causal_init.pt"
    if world == "weave":
        consistent = stage("causal_cd", **{student: causal})["student_ema"]
        causal = weights / "causal_cd.pt"
        save_self_forcing(causal, {"generator": consistent})

    trained = stage("self_forcing_dmd", **{student: causal})
    distilled = {"generator_ema": trained["student_ema"]}
    distilled |= {"critic": trained["critic"]} if "critic" in trained else {}
    save_self_forcing(weights / "self_forcing_dmd.pt", distilled)

    starts = {student: weights / "self_forcing_dmd.pt"}
    if world == "steer":
        stage("world_model", **starts)
        return weights
    if world == "glide":
        stage("predictor_first_chunk", **starts)
        first_chunk = work / "predictor_first_chunk" / "latest" / "predictor.safetensors"
        starts["plugins.predictor_v4.init"] = first_chunk
    stage("predictor_v4_stage1", **starts)
    predictor = work / "predictor_v4_stage1" / "latest" / "predictor.safetensors"
    write_file(weights / predictor.name, predictor.read_bytes())

    if world == "swerve":
        _save_teacher(weights / "i2v", stage("i2v_teacher")["student"], takes_an_image=True)
    return weights


def _save_teacher(folder: Path, tensors: dict[str, Tensor], takes_an_image: bool) -> None:
    save_transformer(folder / "transformer", untrained.CONFIG, tensors)
    if takes_an_image:
        write_json(folder / "model_index.json", {"expand_timesteps": True})
