"""The object that every hook receives."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy
import torch
from torch import Tensor

from fvtrain.batch import Batch
from fvtrain.errors import UsageError, suggest
from fvtrain.placement import Blueprint, named_tensors, place
from fvtrain.plugins import connect_services, load_plugins
from fvtrain.randomness import Random
from fvtrain.ranks import Ranks, local
from fvtrain.recipe import Recipe
from fvtrain.registration import register_plugins
from fvtrain.roles import MakeOptimizer, Role, adamw
from fvtrain.settings import RoleOptions, Settings

if TYPE_CHECKING:
    from fvtrain.checkpoint import Checkpoint


class Run:
    """Building one validates the recipe and its data; it loads no weights and writes nothing."""

    directory: Path  # the run folder, once training has claimed it

    def __init__(
        self, recipe: Recipe, *, training: bool = True, world: int | None = None, check: bool = True
    ) -> None:
        """With `check=False` it has plugins and roles, and has not looked at data or weights."""
        self.recipe, self.training, self.given_world = recipe, training, world
        self.settings = recipe.validate(Settings, recipe.values)
        self.plugins = load_plugins(recipe)
        self.services = connect_services(self.plugins)
        place_in_job = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
        self.ranks = Ranks(self.settings, *((world, 0) if world else place_in_job))
        self.device, self.is_main = self.ranks.device, self.ranks.is_main
        self.random = Random(self.settings.run.seed)
        self.micro_batch = self._micro_batch()
        self.roles: dict[str, Role] = {}
        self.step = self.skipped_updates = 0
        self.metrics: dict[str, Any] = {}
        self.loss_names: dict[str, None] = {}  # the metrics that are loss terms, in order
        # Set this on any rank, and all ranks save and leave together.
        self.stop_requested = False
        # Set these on all ranks in `after_step`, to log or save a step that is not due.
        self.log_requested = self.save_requested = False
        self.kept_steps: set[int] = set()  # whose checkpoints rotation spares
        # The checkpoint that training goes on from, and whether it may though things have changed.
        self.resuming: Checkpoint | None = None
        self.allow_changes = False
        self.weight_files: dict[str, tuple[Role, Mapping[str, Tensor]]] = {}  # of the current save
        self.facts: dict[str, Any] = {}
        self._batches: list[list[Batch]] = []
        # The open regions, outermost first, and how many have been entered: signs of life.
        self.regions: list[str] = []
        self.regions_entered = 0
        self._hooks = register_plugins(self)
        self._around_region = list(self.implementers("around_region").values())
        self.call("configure")
        if check:
            self.check()

    def check(self) -> None:
        self._check_roles()
        self.facts = {key: value for facts in self.call("check") for key, value in facts.items()}

    def call(self, hook: str, **arguments: Any) -> Any:
        return getattr(self._hooks, hook)(run=self, **arguments)

    def implementers(self, hook: str) -> dict[str, Callable[..., Any]]:
        """The plugins that have `hook`, each with a function that calls it alone."""
        found = getattr(self._hooks, hook).get_hookimpls()

        def alone(impl: pluggy.HookImpl) -> Callable[..., Any]:
            return lambda **given: impl.function(
                *({"run": self, **given}[a] for a in impl.argnames)
            )

        return {impl.plugin_name: alone(impl) for impl in reversed(found)}

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        """Name a stretch of work, for profilers and for reports of where a run is."""
        self.regions.append(name)
        self.regions_entered += 1
        try:
            with ExitStack() as stack:
                for around in self._around_region:
                    if context := around(name=name):
                        stack.enter_context(context)
                yield
        finally:
            self.regions.pop()

    def note(self, message: str) -> None:
        """Tell the user something, once per job."""
        if self.is_main:
            print(message, file=sys.stderr, flush=True)

    def declare_role(
        self, name: str, *, trainable: bool, kind: str | None = None, updates: float | None = None
    ) -> Role:
        """Announce a role in `configure`. It takes the options of `kind`, then those of `name`.

        `updates` is how many it can expect, where that is not one for each step.
        """
        if name in self.roles:
            raise UsageError(f"two plugins declare the role '{name}'")
        tables = (self.settings.roles.get(key, RoleOptions()) for key in (kind or name, name))
        written = {key: getattr(t, key) for t in tables for key in t.model_fields_set}
        expected = max(1, round(self.settings.run.steps if updates is None else updates))
        role = self.roles[name] = Role(
            name, kind or name, RoleOptions(**written), trainable and self.training, expected
        )
        role.learned = trainable
        self._optimizer(role)
        return role

    def load_role(self, role: Role, blueprint: Blueprint, trained: list[str] | None = None) -> None:
        """Give `role` its model in `setup`. Roles may share a blueprint, each naming its part."""
        module = blueprint.module
        is_new = all(module is not getattr(other, "module", None) for other in self.roles.values())
        if trained is None:
            trained = [name for name, each in named_tensors(module).items() if each.requires_grad]
            if is_new and not role.trainable:
                module.requires_grad_(False)
        if role.trainable:
            self._check_groups(role, trained)
        if is_new:
            self.call("before_load", role=role, blueprint=blueprint)
            learned = {*trained} if role.learned else set()
            place(blueprint, role.options, self.settings.precision, self.ranks, learned)
        role.attach(blueprint, trained, self._optimizer(role))

    def save_as(self, name: str, role: Role, tensors: Mapping[str, Tensor]) -> None:
        """In `on_save`: give the checkpoint the weight file `name`, with `role`'s metadata.

        Nothing is gathered. Tensors that `state_dict` returns too are stored only once.
        """
        self.weight_files[name] = role, tensors

    @contextmanager
    def use_weights(self, role: Role, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Swap in other values for a role's parameters, sharded as they are, for a while."""

        def swap() -> None:
            if role.options.offload and self.device.type == "cuda":
                torch.cuda.synchronize()  # copies to the GPU may still be reading the host's values
            for name, tensor in weights.items():
                own, other = local(role.parameters[name]), local(tensor)
                kept = own.clone()
                own.copy_(other)
                other.copy_(kept)
            self.call("on_weights_replaced", role=role)

        swap()
        try:
            yield
        finally:
            swap()

    def batches(self, step: int) -> list[list[Batch]]:
        """This rank's micro-batches in each update of `step`, the student's last."""
        if self._batches and self._batches[0][0].step == step:
            return self._batches
        share = self.settings.run.global_batch // self.ranks.data_ranks
        first = self.ranks.data_rank * share
        starts = range(first, first + share, self.micro_batch)
        batches = [
            [Batch(self, step, phase, range(start, start + self.micro_batch)) for start in starts]
            for phase in range(self.settings.run.critic_updates + 1)
        ]
        if step == self.step:  # the very ones that the step uses, so a plugin can fill them early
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

    def _check_roles(self) -> None:
        known = {*self.roles, *(role.kind for role in self.roles.values())}
        for name in self.settings.roles.keys() - known:
            raise self.recipe.error(
                ("roles", name), f"no plugin uses this role. {suggest(name, known)}"
            )
        if not self.training:
            return
        for name, options in self.settings.roles.items():
            roles = [role for role in self.roles.values() if name in (role.name, role.kind)]
            own = {"default", *(group for role in roles for group in role.groups)}
            for group in (
                g for g, table in options.groups.items() if not (table.match or g in own)
            ):
                problem = f"is no group of the model, and has no `match`. {suggest(group, own)}"
                raise self.recipe.error(("roles", name, "groups", group), problem)
            idle = options.model_dump(exclude_defaults=True).keys() - {"offload", "compile"}
            if idle and not any(role.trainable for role in roles):
                self.note(f"roles.{name} is frozen, so its {', '.join(sorted(idle))} do not apply")
        if not self.implementers("student_loss"):
            raise UsageError(f"{self.recipe.name}: no selected plugin has a student_loss")
        if bool(self.settings.run.critic_updates) != bool(self.implementers("critic_loss")):
            problem = "must be above 0 if a selected plugin has a critic_loss, and 0 if none has"
            raise self.recipe.error(("run", "critic_updates"), problem)

    def _check_groups(self, role: Role, trained: list[str]) -> None:
        members = role.group_members(trained)
        for group in sorted(role.options.groups.keys() - members.keys()):
            own_table = self.settings.roles.get(role.name, RoleOptions())
            table = role.name if group in own_table.groups else role.kind
            problem = f"holds no parameter; check its `match` against names like {trained[-1:]}"
            raise self.recipe.error(("roles", table, "groups", group), problem)

    def seed_torch(self) -> None:
        """Address torch's global generators too, so that plugins that use them resume exactly."""
        seed = self.random.at("torch", self.step, self.ranks.data_rank if self.step else 0).bits()
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
