"""Callbacks that make something go wrong in the middle of a run."""

from transformers import TrainerCallback


class AtStep(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.act()


class Crash(AtStep):
    def __init__(self, step=5):
        self.step = step

    def act(self):
        raise ConnectionAbortedError
