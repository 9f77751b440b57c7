"""The object that every hook receives."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, overload

import pluggy
import torch
from torch import Tensor

from fvtrain import checks
from fvtrain.batch import Batch, micro_batches
from fvtrain.config.recipe import Key, Recipe, walk
from fvtrain.config.settings import RoleOptions, Settings
from fvtrain.data_position import Stretch, stretches_until
from fvtrain.errors import UsageError
from fvtrain.formats.checkpoint import Checkpoint
from fvtrain.parallel.ranks import Ranks
from fvtrain.plugins.loading import Service, connect_services, load_plugins
from fvtrain.plugins.registration import register_plugins
from fvtrain.randomness import Random
from fvtrain.roles.placement import Blueprint, compute_dtype, copy_of, named_tensors, place
from fvtrain.roles.role import MakeOptimizer, Phase, Role, adamw
from fvtrain.roles.swapping import swapped_weights
from fvtrain.system.job_environment import rank_and_world

T = TypeVar("T")
LossHook = Literal["critic_loss", "student_loss"]


class Run:
    """Constructing a run validates the recipe and its data, but loads and writes nothing."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        training: bool = True,
        world: int | None = None,
        directory: Path | None = None,
        check: bool = True,
    ) -> None:
        """`check=False` builds the plugins and roles without looking at data or weights.

        `directory` is the run folder. A run that only samples or plans has no such attribute.
        """
        self.recipe, self.training, self.given_world = recipe, training, world
        if directory is not None:
            self.directory = directory
        recipe.commits.pin()
        self.settings = recipe.validate(Settings, recipe.values)
        self.plugins = load_plugins(recipe)
        self.services = connect_services(self.plugins)
        rank = 0
        if not world:
            rank, world = rank_and_world()
        self.ranks = Ranks(self.settings, world, rank)
        self.device, self.is_main = self.ranks.device, self.ranks.is_main
        self.shows_notes = self.is_main
        self.random = Random(self.settings.run.seed)
        self.micro_batch = self._micro_batch()
        self.roles: dict[str, Role] = {}
        self.step = self.skipped_updates = 0
        self.phase: Phase = "student"  # the kind of update that is under way, or was last
        self.metrics: dict[str, Any] = {}
        self.loss_names: dict[str, None] = {}  # the metrics that are loss terms, in order
        # Set this on any rank, and all ranks save and leave together.
        self.stop_requested = False
        self.stop_signal = 0  # the signal that asked this rank to stop, if it was not a plugin
        # Set these on all ranks in `after_step`, to log or save a step that is not due.
        self.log_requested = self.save_requested = False
        self.kept_steps: set[int] = set()  # rotation never deletes these steps' checkpoints
        # `resume_from` sets these.
        self.resuming: Checkpoint | None = None
        self.allow_changes = False
        self.stretches: list[Stretch] = []
        # For each file of another run that this run needs, the path of its copy in the run folder.
        self.held = dict(recipe.held)
        self.weight_files: dict[str, tuple[Role, Mapping[str, Tensor]]] = {}  # of the current save
        self.facts: dict[str, Any] = {}
        self._batches: list[list[Batch]] = []
        # The open regions, outermost first, and how many were ever entered, for the watchdog.
        self.regions: list[str] = []
        self.regions_entered = 0
        self._hooks = register_plugins(self)
        self._around_region = list(self.implementers("around_region").values())
        self.call("configure")
        if check:
            self.check()

    @property
    def compute_dtype(self) -> torch.dtype:
        return compute_dtype(self.settings.precision, self.device)

    @property
    def accumulation_steps(self) -> int:
        """How many micro-batches each rank has in an update of the full global batch."""
        return self.settings.run.global_batch // (self.micro_batch * self.ranks.data_ranks)

    def resume_from(self, checkpoint: Checkpoint, allow_changes: bool = False) -> None:
        """Make this the run that continues `checkpoint`. Call it before `check`; it loads nothing.

        `allow_changes` lets the recipe and the data differ from the checkpoint's.
        """
        self.resuming, self.allow_changes = checkpoint, allow_changes
        self.held = checkpoint.state["held"] | self.held
        self.stretches = stretches_until(checkpoint.state, self.settings.run)

    def check(self) -> None:
        if not self.resuming:
            checks.check_kinds(self)
        checks.check_role_names(self)
        if self.training:
            checks.check_role_tables(self)
            checks.check_losses(self)
        self.facts = {key: value for facts in self.call("check") for key, value in facts.items()}
        if self.training and not self.resuming:
            checks.check_facts(self.recipe, self.facts)

    def get(self, service: Service[T]) -> T:
        """The plugin that provides `service`."""
        provider = self.find(service)
        if provider is None:
            raise UsageError(f"the recipe selects no plugin that provides '{service}'")
        return provider

    def find(self, service: Service[T]) -> T | None:
        """The plugin that provides `service`, or None if the recipe selects none."""
        return self.services.get(service)

    def provide(self, service: Service[T], value: T) -> None:
        """Provide an object that is not a plugin, such as a model that several plugins share."""
        if service in self.services:
            raise UsageError(f"'{service}' is provided twice")
        self.services[service] = value

    @overload
    def call(self, hook: Literal["check"]) -> list[dict[str, Any]]: ...

    @overload
    def call(self, hook: LossHook, *, batch: Batch) -> list[dict[str, Tensor]]: ...

    @overload
    def call(self, hook: str, **arguments: object) -> object: ...

    def call(self, hook: str, **arguments: object) -> object:
        return getattr(self._hooks, hook)(run=self, **arguments)

    def knows_hook(self, hook: str) -> bool:
        return hasattr(self._hooks, hook)

    def implementers(self, hook: str) -> dict[str, Callable[..., object]]:
        """For each plugin that implements `hook`, a function that calls only that plugin."""
        if not self.knows_hook(hook):
            return {}

        def call(impl: pluggy.HookImpl, /, **arguments: object) -> object:
            available = {"run": self, **arguments}
            return impl.function(*(available[name] for name in impl.argnames))

        impls = getattr(self._hooks, hook).get_hookimpls()
        return {impl.plugin_name: partial(call, impl) for impl in reversed(impls)}

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        """Name a span of work, for profilers and for the watchdog's report."""
        self.regions.append(name)
        self.regions_entered += 1
        try:
            with ExitStack() as stack:
                for around in self._around_region:
                    if context := around(name=name):
                        stack.enter_context(cast(AbstractContextManager[object], context))
                yield
        finally:
            self.regions.pop()

    def note(self, message: str) -> None:
        """Print a message to standard error, on one rank only."""
        if self.shows_notes:
            print(message, file=sys.stderr, flush=True)

    def key_of(self, plugin: object, *key: str) -> Key:
        """The recipe key of an option, under whatever name the recipe selects its plugin.

        `plugin` is the plugin itself, or a service that it provides.
        """
        instance = self.get(plugin) if isinstance(plugin, Service) else plugin
        name = next(name for name, entry in self.plugins.items() if entry.instance is instance)
        return ("plugins", name, *key)

    def note_unused(self, key: Key, reason: str) -> None:
        """Warn if the user has set `key`, which has no effect for `reason`."""
        if self.training and self.recipe.is_own(key) and key in dict(walk(self.recipe.values)):
            self.note(f"warning: {'.'.join(key)} has no effect, as {reason}")

    def declare_role(
        self,
        name: str,
        *,
        trainable: bool,
        kind: str | None = None,
        updates: float | None = None,
        learns_in: Phase | None = None,
    ) -> Role:
        """Declare a role in `configure`. It takes the options of `kind`, then those of `name`.

        `updates` is the expected number of its updates, if that is not one per step. With
        `learns_in`, only that kind of update trains it; the other kind's gradient passes through.
        """
        if name in self.roles:
            raise UsageError(f"two plugins declare the role '{name}'")
        if learns_in not in (None, "critic", "student"):
            raise UsageError(f"role '{name}' learns in 'critic' or 'student', not '{learns_in}'")
        tables = (self.settings.roles.get(key, RoleOptions()) for key in (kind or name, name))
        values = {k: v for table in tables for k, v in table.model_dump(exclude_unset=True).items()}
        options = self.recipe.validate(RoleOptions, values, ("roles", name))
        expected = max(1, round(self.settings.run.steps if updates is None else updates))
        role = self.roles[name] = Role(
            name, kind or name, options, trainable and self.training, expected
        )
        role.learned, role.learns_in = trainable, learns_in
        self._optimizer(role)
        return role

    def load_role(self, role: Role, blueprint: Blueprint, trained: list[str] | None = None) -> None:
        """Give `role` its model in `setup`. Roles that share a model each name their `trained`."""
        module = blueprint.module
        is_new = all(other.module is not module for other in self.roles.values() if other.is_loaded)
        if trained is None:
            tensors = named_tensors(module)
            trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
            if is_new and not role.trainable:
                module.requires_grad_(False)
        if role.trainable:
            checks.check_groups_are_filled(self, role, trained)
        if is_new:
            self.call("before_load", role=role, blueprint=blueprint)
            checks.check_streaming(self, role, blueprint)
            learned = {*trained} if role.learned else set()
            place(blueprint, role.options, self.settings.precision, self.ranks, learned)
        role.attach(blueprint, trained, self._optimizer(role))

    def copy_of(self, blueprint: Blueprint) -> Blueprint:
        """In `before_load`: copy a blueprint for `frozen_twin`, as loading consumes it."""
        return copy_of(blueprint, self.ranks)

    def frozen_twin(self, role: Role, blueprint: Blueprint, name: str) -> Role:
        """A second model from a copy of `role`'s blueprint, with the same shards and types.

        It is not among `self.roles`: the caller sets its values, and saves them.
        """
        place(blueprint, role.options, self.settings.precision, self.ranks)
        blueprint.module.requires_grad_(False)
        twin = Role(name, name, role.options, trainable=False, expected_updates=1)
        twin.attach(blueprint, [], adamw)
        return twin

    def save_as(self, name: str, role: Role, tensors: Mapping[str, Tensor]) -> None:
        """In `on_save`: give the checkpoint the weight file `name`, with `role`'s metadata.

        Nothing is gathered. Tensors that `state_dict` returns too are stored only once.
        """
        self.weight_files[name] = role, tensors

    def use_weights(
        self, role: Role, weights: Mapping[str, Tensor]
    ) -> AbstractContextManager[None]:
        """Swap in other values for a role's parameters, sharded as they are, for a while."""
        notify = partial(self.call, "on_weights_replaced", role=role)
        return swapped_weights(role, weights, self.roles.values(), self.device, notify)

    def batches(self, step: int) -> list[list[Batch]]:
        """This rank's micro-batches in each update of `step`, the student's last."""
        if self._batches and self._batches[0][0].step == step:
            return self._batches
        phases = range(self.settings.run.critic_updates + 1)
        batches = [micro_batches(self, step, phase) for phase in phases]
        if step == self.step:  # the step uses these same objects, so a plugin can fill them early
            self._batches = batches
        return batches

    def resolved_recipe(self) -> dict[str, Any]:
        """The recipe with every default filled in."""
        return self.settings.model_dump(mode="json", exclude={"roles", "plugins"}) | {
            "roles": {name: r.options.model_dump(mode="json") for name, r in self.roles.items()},
            "plugins": {name: plugin.table for name, plugin in self.plugins.items()},
        }

    def _micro_batch(self) -> int:
        options, ranks = self.settings.run, self.ranks.data_ranks
        micro = options.micro_batch or max(1, options.global_batch // ranks)
        if self.training and options.global_batch % (micro * ranks):
            problem = f"is not a multiple of micro_batch {micro} × {ranks} data-parallel ranks"
            raise self.recipe.error(("run", "global_batch"), f"{options.global_batch} {problem}")
        return micro

    def _optimizer(self, role: Role) -> MakeOptimizer:
        name = role.options.optimizer
        if name == "adamw":
            return adamw
        if f"optimizer.{name}" not in self.services:
            problem = f"no selected plugin provides 'optimizer.{name}'"
            raise self.recipe.error(("roles", role.name, "optimizer"), problem)
        make: MakeOptimizer = self.services[f"optimizer.{name}"].make_optimizer
        return make

    def seed_torch(self) -> None:
        """Seed torch's global generators by step, so that plugins using them resume exactly."""
        seed = self.random.at("torch", self.step, self.ranks.data_rank if self.step else 0).bits()
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
