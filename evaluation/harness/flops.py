"""Counts the operations that a workload needs, to compare a tool's speed with the machine's peak rate."""


def linear_flops(flags: dict, parameters: dict[str, int], tokens: float, targets: int) -> float:
    """Counts those of the linear layers, for `tokens` through the layers and `targets` through the head.

    A pass without a gradient takes one product for each weight. Training takes two, or three if the weight
    itself is trained.
    """
    training = (3 if flags.get("finetuning_type") == "full" else 2) * flags.get("ppo_epochs", 1)
    # These passes sample, and run the reference and the reward model.
    in_layers, in_head = {"dpo": (1, 1), "grpo": (1, 1), "ppo": (3, 2)}.get(flags["stage"], (0, 0))
    if flags.get("critic") == "separate":
        in_layers += 1 + training
    layers = parameters["layers"] * tokens * (in_layers + training)
    head = parameters["head"] * targets * (in_head + training)
    return 2 * (layers + head)


def count_parameters(model) -> dict[str, int]:
    layers = sum(weight.numel() for weight in model.model.layers.parameters())
    return {"layers": layers, "head": model.lm_head.weight.numel()}
