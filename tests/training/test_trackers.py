import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

from reference import curve


def test_tensorboard_gets_the_curve(train, tmp_path):
    result = train(report_to="tensorboard", logging_dir=tmp_path / "logs", val_size=2)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    for tag, name in (("train/loss", "loss"), ("eval/token_accuracy", "eval_token_accuracy")):
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(curve(result.history, name))


def test_wandb_gets_the_project_name_tags_and_loss(train):
    import wandb

    seen = {}

    class Look(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            run = wandb.run
            seen.update(project=run.project, name=run.name, tags=run.tags, loss=run.summary["train/loss"])

    result = train([Look()], report_to="wandb", project="harbour", run_name="first", wandb_tags="tiny,cpu")
    wandb.teardown()
    assert seen == {
        "project": "harbour",
        "name": "first",
        "tags": ("tiny", "cpu"),
        "loss": curve(result.history)[-1],
    }
    assert list(result.output_dir.glob("wandb/offline-run-*/*.wandb"))


def test_wandb_gets_the_adapter_as_the_model(train, monkeypatch):
    import wandb

    logged = []
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    monkeypatch.setattr(
        wandb.Run, "log_artifact", lambda _, artifact, aliases: logged.append((artifact, aliases))
    )
    run = train(report_to="wandb").output_dir
    wandb.teardown()
    [files] = [artifact.manifest.entries for artifact, aliases in logged if aliases == ["final_model"]]
    assert files["adapter_model.safetensors"].size == (run / "adapter_model.safetensors").stat().st_size
    assert "adapter_config.json" in files and not {"model.safetensors", "samples.txt"} & files.keys()
