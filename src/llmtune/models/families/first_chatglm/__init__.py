"""Supports the first ChatGLM-6B, which has no counterpart in transformers."""

from llmtune.models.families.first_chatglm.family import FirstChatGlm
from llmtune.models.families.first_chatglm.quirks import FirstGlmQuirks

__all__ = ["FirstChatGlm", "FirstGlmQuirks"]
