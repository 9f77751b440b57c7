"""The frozen causal model that teaches a causal student on clean history."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from fvtrain import Role, Run
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.services import sampler_of
from fvtrain_plugins.protocols.abilities import CarriesSources
from fvtrain_plugins.protocols.condition import Condition
from fvtrain_plugins.protocols.family import family_of, name_of_family
from fvtrain_plugins.weights.role_names import is_low_noise
from fvtrain_plugins.weights.starts import DefaultStart, Start, default_start, requested_start

CAUSAL_TEACHER = "causal_teacher"


def causal_teacher_of(run: Run) -> Denoiser:
    """As `teacher_of`, but causal. By default it has the student's starting weights.

    Its role is not `teacher`, or a later stage would take it for the bidirectional teacher.
    """
    if existing := Denoiser.find(run, CAUSAL_TEACHER):
        return existing
    teacher = Denoiser(run, CAUSAL_TEACHER, trainable=False)
    for expert in teacher.experts:
        expert.extras["causal"] = sampler_of(run).causal
    start: DefaultStart = partial(_start_of_student, run)
    run.provide(default_start(CAUSAL_TEACHER), start)
    return teacher


def teacher_forced(condition: Condition, clean: Tensor) -> Condition:
    """Make every chunk take its history from `clean`, so that one pass covers all chunks."""
    return Condition(condition.text, {**condition.extras, "clean": clean}, condition.given)


def _start_of_student(run: Run, teacher: Role) -> Start:
    experts = sampler_of(run).student.experts
    student = experts[-1 if is_low_noise(teacher.name) else 0].role
    start, family = requested_start(run, student), family_of(run)
    if start.source or not isinstance(family, CarriesSources):
        return start
    table = run.plugins[name_of_family(run)].table
    return replace(start, source=family.source_in(table, student.name, student.kind))
