"""Importing this lets transformers load a run on the first ChatGLM. The code on its model card does so."""

from llmtune.models.families.first_chatglm.modeling import FirstGlmConfig, FirstGlmForCausalLM

__all__ = ["FirstGlmConfig", "FirstGlmForCausalLM"]
