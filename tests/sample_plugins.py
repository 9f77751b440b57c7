"""Plugins that tests select as local files, as a lab would while experimenting."""

import os
import signal
import time
from pathlib import Path

import torch
from pydantic import BaseModel, SecretStr

from fvtrain import Blueprint, hookimpl, local
from fvtrain_plugins import api

LINE = str(Path(__file__).with_name("line.toml"))  # a recipe of the plugin below


class Line:
    """Fits y = w·x, so that an update can be worked out by hand."""

    @hookimpl
    def configure(self, run):
        self.role = run.declare_role("student", trainable=True)

    @hookimpl
    def setup(self, run):
        run.load_role(self.role, Blueprint(torch.nn.Linear(3, 2)))

    @hookimpl
    def student_loss(self, run, batch):
        x = batch.normal("x", (3,))
        return {"fit": (self.role.module(x) - 5 * x[:, :2]).square().mean()}


class Stateful:
    """Keeps every kind of state, and draws from torch's global generator."""

    def __init__(self):
        self.total, self.seen = 0.0, torch.zeros(0)

    @hookimpl
    def after_step(self, run):
        self.total += torch.rand(()).item()
        self.seen = torch.cat([self.seen, torch.tensor([self.total])])
        run.metrics |= {"total": self.total, "seen": self.seen.sum().item()}

    @hookimpl
    def on_save(self, run, directory):
        (directory / "note.txt").write_text(f"step {run.step}")

    @hookimpl
    def state_dict(self):
        return {"total": self.total, "seen": self.seen}

    @hookimpl
    def load_state_dict(self, state):
        self.total, self.seen = state["total"], state["seen"]


class Fault:
    """Goes wrong on one rank at one step."""

    kind = "observer"

    class Options(BaseModel):
        what: str
        step: int = 2
        rank: int = 0

    def __init__(self, options):
        self.options = options

    def due(self, run, what):
        return (what, run.step, run.ranks.rank) == (
            self.options.what,
            self.options.step,
            self.options.rank,
        )

    @hookimpl
    def before_step(self, run):
        if self.due(run, "raise"):
            raise ZeroDivisionError("on purpose")
        if self.due(run, "stall"):
            time.sleep(600)
        while self.due(run, "await_signal") and not run.stop_requested:
            time.sleep(0.01)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            if self.due(run, number.name):
                os.kill(os.getpid(), number)

    @hookimpl
    def student_loss(self, run, batch):
        if self.options.what == "poison":
            return {
                "fault": batch.sample.sum() * (float("nan") if self.due(run, "poison") else 0.0)
            }

    @hookimpl
    def on_save(self, run, directory):
        if self.due(run, "kill_in_save"):
            os.kill(os.getpid(), signal.SIGKILL)


class Slow:
    kind = "observer"

    @hookimpl
    def before_step(self):
        time.sleep(2)


class Regulariser:
    @hookimpl
    def student_loss(self, run, batch):
        return {"energy": batch.sample.square().mean()}


class Secretive:
    class Options(BaseModel):
        token: SecretStr

    def __init__(self, options):
        self.token = options.token.get_secret_value()

    @hookimpl
    def on_start(self):
        assert self.token == "abc"


class Overflow:
    """Makes the student's weights infinite in the second step."""

    @hookimpl
    def after_optimizer(self, run, role):
        if run.step == 2 and run.ranks.rank == run.ranks.world - 1:
            local(role.parameters["proj_out.bias"])[0] = float("inf")


class Misspelt:
    @hookimpl
    def befor_step(self, run):
        pass


class StateShare:
    """Logs how many numbers of training state this rank holds."""

    @hookimpl
    def after_step(self, run):
        tensors = [p for role in run.roles.values() for p in role.module.parameters()]
        for role in (role for role in run.roles.values() if role.trainable):
            tensors += [t for state in role.optimizer.state.values() for t in state.values()]
        tensors += run.services["ema"].state_dict().values()
        run.metrics["state_numbers"] = sum(local(tensor).numel() for tensor in tensors)


class Freeze:
    """From step 3 on, drives the student towards still videos."""

    @hookimpl
    def student_loss(self, run, batch):
        return {"stillness": 100 * (run.step > 2) * batch.sample.diff(dim=2).square().mean()}


class MeanColour:
    """Features of a lab's own: each frame's mean colour."""

    kind = "model"
    provides = ("frame_features",)

    def fingerprint(self):
        return "mean-colour"

    def of_frames(self, frames):
        return frames.mean((2, 3)) + 1


class ControlOfAMethod:
    control = api.Control(name="depth", layer=torch.nn.Linear, adds_to="tokens")
