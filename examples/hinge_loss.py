"""Run with: llmtune --stage dpo --pref_loss examples/hinge_loss.py:hinge ..."""


def hinge(chosen, rejected, beta):
    """Stops pushing a pair apart once the chosen completion leads by 1 / beta (arXiv 2309.06657)."""
    return (1 - beta * (chosen - rejected)).relu()
