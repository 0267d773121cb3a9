"""Run with: llmtune --stage examples/focal_loss.py:Focal --focal_gamma 3 ..."""

import llmtune


class Focal(llmtune.Stage):
    """The loss is the mean of -(1 - p)^gamma log p over the completions' tokens."""

    class Config(llmtune.Options):
        focal_gamma: float = 2.0
        """Exponent of the focal weight. A higher value gives less weight to easy tokens."""

    def loss(self, output, examples):
        weights = (1 - output.logprobs.exp()) ** self.config.focal_gamma
        return llmtune.Loss(-(weights * output.logprobs).sum(), {"sft_loss": -output.logprobs.sum()})
