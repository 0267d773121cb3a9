"""A tool and an environment, for --tools and --environment."""


def add(first: int, second: int) -> int:
    """Adds two numbers.

    Args:
        first: One number.
        second: The other number.
    """
    return first + second


class Quiz:
    """The model hands in its answer by calling a tool."""

    def reset(self, answer: str, **others) -> str:
        self.wanted, self.given = answer, None
        return " Hand in your answer."

    def hand_in(self, number: int) -> str:
        """Hands in the answer.

        Args:
            number: The answer.
        """
        self.given = str(number)
        return "Thank you."

    def get_reward(self) -> float:
        return float(self.given == self.wanted)
