"""Keeps the module paths of earlier releases working. Each gives the very objects that moved."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "fvtrain_plugins."
# Each old module, and the modules that hold its names now.
MOVED: dict[str, tuple[str, ...]] = {
    "commands.remake_nano": ("wan.nano_command",),
    "export": ("exporting", "wan.export"),
    "methods.predictor_v4.network": ("wan.predictor",),
    "models": (),
    "models.causal": ("api.causal",),
    "models.denoiser": ("api.denoiser", "api.expert", "api.loading"),
    "models.experts": ("adapters.experts",),
    "models.family": ("api.family",),
    "models.flow": ("api.flow",),
    "models.lora": ("adapters.lora", "wan.plugin"),
    "models.stored": ("weights.files", "weights.starts", "adapters.stored_weights"),
    "models.work": ("api.work",),
    "nano.remake": ("wan.nano_weights",),
    "performance.dry_run": ("planning.dry_run",),
    "performance.fake_step": ("planning.fake_step",),
    "performance.fakes": ("planning.fakes",),
    "performance.meter": ("planning.meter",),
    "performance.plan": ("planning.plan", "wan.plugin"),
    "performance.sketch": ("planning.sketch",),
    "sampling.before_after": ("evaluation.before_after",),
    "sampling.generate": ("sampling.request", "evaluation.scores"),
    "sampling.sampler": ("api.sampler",),
    "sampling.teacher": ("evaluation.teacher",),
    "sampling.validation": ("evaluation.validation",),
    "sampling.watch": ("evaluation.watch",),
}


class _Gathered(ModuleType):
    """An old module whose names now lie in several. Setting one sets it where it is read."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name.startswith("_"):
            return
        for home in _homes_of(self.__name__):
            if hasattr(home, name):
                setattr(home, name, value)


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(PACKAGE) or name.removeprefix(PACKAGE) not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=not MOVED[name.removeprefix(PACKAGE)])

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Gathered(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        homes = _homes_of(module.__name__)
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
            return
        for home in reversed(homes):
            public = {name: value for name, value in vars(home).items() if name[0] != "_"}
            vars(module).update(public)


def _homes_of(old: str) -> list[ModuleType]:
    return [import_module(PACKAGE + home) for home in MOVED[old.removeprefix(PACKAGE)]]


def keep_old_paths() -> None:
    # First, or a folder of stale bytecode that is left in a checkout would be found instead.
    sys.meta_path.insert(0, _OldPaths())
