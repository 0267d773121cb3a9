import math

import pytest
import torch

from reference import curve, load_plain, logits, mean_loss
from tiny import VOCABULARY, save_model

TEXT = [{"text": "The tide comes in, and the tide goes out. " * 3}, {"text": "Owls sleep by day."}]


def test_perplexity_is_that_of_the_saved_model(train, dump):
    flags = {"stage": "pt", "cutoff_len": 24}
    result = train(dataset=TEXT, eval_dataset=TEXT, **flags)
    blocks = [(line["input_ids"], line["labels"]) for line in dump(TEXT, **flags)]
    expected = mean_loss(load_plain(result.output_dir), blocks).exp().item()
    assert result.metrics["eval_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_training_from_scratch_needs_no_weights(train, tmp_path):
    config = save_model(tmp_path / "config", initializer_range=0.02)
    (config / "model.safetensors").unlink()
    result = train(stage="pt", model_name_or_path=config, dataset=TEXT, train_from_scratch=True, max_steps=30)
    losses = curve(result.history)
    assert losses[0] == pytest.approx(math.log(VOCABULARY), abs=0.1)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(logits(load_plain(result.output_dir)), logits(result.model))
