"""Hooks that plugins declare, for a question that any number of other plugins may answer."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

from fvtrain.hooks import hookimpl, hookspec
from fvtrain.plugins.host import RunView

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
AnyRun = TypeVar("AnyRun", bound=RunView)
Method = TypeVar("Method", bound=Callable[..., object])


class Hook(Generic[Arguments, Answer]):
    """Decorate an empty function with this, and mark each implementation with `@NAME.impl`.

    The function's first argument is `run`. As with the kernel's hooks, an implementation takes
    only the arguments that it needs.
    """

    def __init__(self, spec: Callable[Concatenate[AnyRun, Arguments], Answer | None]) -> None:
        self.name, self.__doc__ = spec.__name__, spec.__doc__
        self.spec: Callable[..., object] = hookspec(spec)
        self.is_region = True
        # Each selection of a `plugin_file` runs that file again, and declares the hook again.
        self.origin = Path(inspect.getfile(spec)).resolve(), spec.__qualname__
        parameters = list(inspect.signature(spec).parameters.values())
        if not parameters or parameters[0].name != "run":
            raise TypeError(f"the first argument of the hook {self.name} must be `run`")
        if any(p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
            raise TypeError(
                f"the hook {self.name} may have no default, * or ** among its arguments"
            )
        self._names = [parameter.name for parameter in parameters[1:]]

    def impl(self, method: Method) -> Method:
        """Mark `method` as an implementation. It carries the hook, so none has to be registered."""
        vars(method)["fvtrain_hook"] = self
        return hookimpl(specname=self.name)(method)

    def __call__(
        self, run: RunView, *positional: Arguments.args, **keywords: Arguments.kwargs
    ) -> list[Answer]:
        """The answers that are not None, in recipe order."""
        if not run.knows_hook(self.name):
            return []
        return cast(list[Answer], run.call(self.name, **self._by_name(positional), **keywords))

    def by_plugin(
        self, run: RunView, *positional: Arguments.args, **keywords: Arguments.kwargs
    ) -> dict[str, Answer]:
        """The answers that are not None, by plugin name."""
        answers = {}
        for plugin, call in run.implementers(self.name).items():
            answer = call(**self._by_name(positional), **keywords)
            if answer is not None:
                answers[plugin] = cast(Answer, answer)
        return answers

    def _by_name(self, positional: tuple[object, ...]) -> dict[str, object]:
        return dict(zip(self._names, positional, strict=False))
