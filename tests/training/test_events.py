import pytest

from llmtune import Callback, Cancel
from reference import curve, load_plain


class Recorder(Callback):
    def __init__(self, cancel_at=None):
        self.cancel_at, self.events, self.logs = cancel_at, [], []

    def on_status(self, status):
        self.record(status)

    def on_parameters(self, counts):
        self.counts = counts
        self.record("parameters")

    def on_log(self, logs):
        self.logs.append(logs)
        self.record("log")

    def record(self, event):
        self.events.append(event)
        if event == self.cancel_at:
            raise Cancel


BEFORE_TRAINING = ["loading", "preparing data", "loading weights", "parameters", "training"]


def test_a_callback_sees_the_whole_run(train):
    recorder = Recorder()
    result = train([recorder])
    assert recorder.events == [*BEFORE_TRAINING, "log", "log"]
    assert (recorder.counts.trainable, recorder.counts.total) == result.model.get_nb_trainable_parameters()
    assert curve(recorder.logs) == curve(result.history)
    assert [(logs["step"], logs["max_steps"]) for logs in recorder.logs] == [(1, 2), (2, 2)]
    assert not result.cancelled


@pytest.mark.parametrize("event", BEFORE_TRAINING)
def test_an_early_cancel_writes_nothing(event, train):
    recorder = Recorder(event)
    result = train([recorder])
    assert recorder.events[-1] == event
    assert result.cancelled and result.model is None and not result.output_dir.exists()


def test_a_cancel_in_training_saves_what_was_trained(train):
    result = train([Recorder("log")], num_train_epochs=3)
    assert (result.cancelled, result.steps) == (True, 1)
    assert all(
        weight.any() for name, weight in load_plain(result.output_dir).named_parameters() if "lora_" in name
    )
