"""Decides what a file is, before any of it is translated."""

import re
from pathlib import PurePath
from typing import Any

import yaml

from fvtrain import UsageError
from fvtrain.errors import listed
from fvtrain.system.text_files import with_plain_spaces
from fvtrain_plugins.importing.shell import Script

MARKERS = ("--pretrained_model_name_or_path", "--model_path")
WAN_TRAINERS = re.compile(r"wan_(i2v_)?(training|distillation|self_forcing_distillation)_pipeline")
# By a part of the program's name, the first that matches.
OTHER_PROGRAMS = {
    "preprocess": "preprocesses data; fvtrain preprocess does that here",
    "inference|generate|sample|serve|gradio|basic": "makes videos; fvtrain sample does that here",
    "^ode_": "is the legacy ODE trainer; use FastVideo's YAML for it, or the recipe wan/ode_init",
    "(training|distillation)_pipeline": "trains another model than the stock Wan",
}
# Keys that identify the trainers whose configs look like Self-Forcing's.
SIMILAR_TRAINERS = {
    "CausVid": {"generator_task", "generator_grad", "distillation_loss"},
    "Self-Forcing-Plus": {"generator_type", "generator_name"},
    "LongLive": {"streaming_training", "slice_last_frames", "global_sink"},
}
FOR_INFERENCE = {"prompt", "prompts", "request", "generator", "output_folder", "output_path"}


def training_launch(script: Script) -> tuple[str, list[str]]:
    """Return the name of the FastVideo Wan trainer that the script starts, and its command."""
    launches = [command for command in script.commands if any(map(_is_marker, command))]
    trainers = [command for command in launches if WAN_TRAINERS.fullmatch(_program_of(command))]
    if not trainers:
        _refuse_known(script, [_program_of(command) for command in launches or script.commands])
    for command in trainers or script.commands:
        if configs := [word for word in command if word.endswith((".yaml", ".yml"))]:
            config = configs[0].rpartition("=")[2]
            raise UsageError(f"{script.name} keeps its settings in {config}; import that file")
    if launches and not trainers:
        raise UsageError(
            f"{script.name} runs {_program_of(launches[0]) or 'a program'}, which is none of "
            "FastVideo's Wan trainers, such as wan_training_pipeline.py"
        )
    if len(trainers) != 1:
        raise UsageError(
            f"{script.name}: expected one command with {MARKERS[0]}, as FastVideo's legacy "
            f"trainer takes, and found {len(trainers)}"
        )
    return _program_of(trainers[0]), trainers[0]


def _refuse_known(script: Script, programs: list[str]) -> None:
    for pattern, purpose in OTHER_PROGRAMS.items():
        if matching := [program for program in programs if re.search(pattern, program)]:
            raise UsageError(f"{script.name} runs {matching[0]}, which {purpose}")


def _program_of(command: list[str]) -> str:
    """Return the Python file's stem, the module's last name, or the `fastvideo` subcommand."""
    for before, word in zip(["", *command], command, strict=False):
        if word.endswith(".py"):
            return PurePath(word).stem
        if before in ("-m", "--module", "fastvideo") and not word.startswith("torch."):
            return word.rpartition(".")[2]
    return ""


def _is_marker(word: str) -> bool:
    name = word[2:].partition("=")[0].replace("-", "_")
    return f"--{name}" in MARKERS


def read_yaml(source: str, name: str) -> dict[str, Any]:
    try:
        config = yaml.safe_load(with_plain_spaces(source))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise UsageError(f"{where}: invalid YAML: {getattr(error, 'problem', error)}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{name} holds no YAML mapping")
    return {str(key): value for key, value in config.items()}


def refuse_other_configs(config: dict[str, Any], name: str) -> None:
    """Refuse a YAML file that only looks like Self-Forcing's."""
    for trainer, marker_keys in SIMILAR_TRAINERS.items():
        if keys := sorted(marker_keys & config.keys()):
            raise UsageError(
                f"{name} is a config of {trainer} (it has {listed(keys)}), whose method and "
                "defaults are not Self-Forcing's"
            )
    if "rolling_forcing" in PurePath(name).name.lower().replace("-", "_"):
        raise UsageError(f"{name} is Rolling Forcing's, another method with Self-Forcing's keys")
    if FOR_INFERENCE & config.keys() and "trainer" not in config:
        raise UsageError(f"{name} is a config for making videos; fvtrain sample does that here")
