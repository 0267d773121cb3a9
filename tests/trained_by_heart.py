"""A tiny model that knows a few tickets and tool calls by heart, and gets some others wrong."""

import json

from transformers.utils import get_json_schema

import llmtune
from tiny import chat

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Route it."
TICKETS = [
    {"text": "No power", "category": "device", "priority": "high"},
    {"text": "Wrong bill", "category": "billing", "priority": "low"},
    {"text": "Paid twice", "category": "billing", "priority": "high"},
    {"text": "Dim screen", "category": "device", "priority": "low"},
]


def rain(city: str):
    """Rain.

    Args:
        city: Where.
    """
    return "3 mm"


class Weather:
    """An environment that rewards each call."""

    def reset(self, rest):
        self.asked = []
        return rest

    def rain(self, city: str):
        """Rain.

        Args:
            city: Where.
        """
        self.asked.append(city)
        return "3 mm"

    def get_reward(self):
        return len(self.asked)


TOOLS = [get_json_schema(rain)]


def as_object(ticket):
    return json.dumps({name: ticket[name] for name in ("category", "priority")})


def calling(question, *cities):
    calls = [
        {"type": "function", "function": {"name": "rain", "arguments": {"city": city}}} for city in cities
    ]
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    return {"messages": [{"role": "user", "content": question}, reply], "tools": TOOLS}


_RESULT = [{"role": "tool", "content": "3 mm"}, {"role": "assistant", "content": "It is wet."}]
CALLS = [
    calling("Lima?", "Lima") | {"messages": calling("Lima?", "Lima")["messages"] + _RESULT},
    calling("Both?", "Oslo", "Lima"),
    chat("Hello", "Good day.") | {"tools": TOOLS},
]


def train(model, folder, **changes):
    flags = {
        "dataset": [*TICKETS, *CALLS],
        "prompt_column": "text",
        "response_column": "category,priority",
        "system_prompt": SYSTEM,
        "template": "chatml",
        "lora_rank": 32,
        "additional_target": "lm_head",
        "learning_rate": 1e-2,
        "max_steps": 80,
        "bf16": False,
        "use_cpu": True,
    }
    return llmtune.train(
        model=model, output_dir=folder / "router", cache_dir=folder, **flags | changes
    ).output_dir
