"""Registers a run's plugins with pluggy, so that each call of a hook is a named region."""

import inspect
from collections.abc import Callable
from types import ModuleType

import pluggy

from fvtrain import hooks
from fvtrain.errors import UsageError, suggest
from fvtrain.plugins.declared_hooks import Hook
from fvtrain.plugins.host import RunView

Declared = dict[str, Hook[..., object]]
KERNEL_HOOKS = [name for name, value in vars(hooks).items() if hasattr(value, "fvtrain_spec")]


def register_plugins(run: RunView) -> pluggy.HookRelay:
    declared = _declared_hooks(run)
    manager = pluggy.PluginManager("fvtrain")
    manager.add_hookspecs(hooks)
    if declared:
        specs = ModuleType("declared_hooks")
        vars(specs).update({name: hook.spec for name, hook in declared.items()})
        manager.add_hookspecs(specs)
    # pluggy calls the last one registered first.
    for name, plugin in reversed(run.plugins.items()):
        try:
            manager.register(plugin.instance, name)
        except pluggy.PluginValidationError as error:
            raise UsageError(str(error)) from None

    untraced = {"around_region", *(name for name, hook in declared.items() if not hook.is_region)}
    for hook, caller in vars(manager.hook).items():
        for impl in caller.get_hookimpls():
            _refuse_unknown(hook, impl, declared)
            if not (impl.wrapper or impl.hookwrapper or hook in untraced):
                impl.function = _traced(run, impl.function, impl.plugin_name, hook)
    return manager.hook


def _declared_hooks(run: RunView) -> Declared:
    """The plugin-declared hooks that a selected plugin implements."""
    declared: Declared = {}
    for name, plugin in run.plugins.items():
        for _, method in inspect.getmembers(type(plugin.instance), inspect.isfunction):
            hook = vars(method).get("fvtrain_hook")
            if hook is None:
                continue
            first = declared.setdefault(hook.name, hook)
            if hook.name in KERNEL_HOOKS or first.origin != hook.origin:
                raise UsageError(f"plugin '{name}': two different hooks are named '{hook.name}'")
    return declared


def _refuse_unknown(hook: str, impl: pluggy.HookImpl, declared: Declared) -> None:
    is_declared = hook in declared and hasattr(impl.function, "fvtrain_hook")
    if is_declared or impl.optionalhook or hook in KERNEL_HOOKS:
        return
    raise UsageError(
        f"plugin '{impl.plugin_name}': no hook '{hook}'. {suggest(hook, KERNEL_HOOKS)} "
        f"If a plugin declares it, import it, and mark the method with @{hook}.impl"
    )


def _traced(
    run: RunView, function: Callable[..., object], plugin: str, hook: str
) -> Callable[..., object]:
    def traced(*arguments: object, **with_defaults: object) -> object:
        try:
            with run.region(f"{plugin}.{hook}"):
                return function(*arguments, **with_defaults)
        except Exception as error:
            if run.step or not isinstance(error, UsageError):
                error.add_note(f"in plugin '{plugin}', hook {hook}, at step {run.step}")
            raise

    return traced
