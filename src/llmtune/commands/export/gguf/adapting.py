"""Rewrites a merged model's small files, where llama.cpp would read them otherwise than transformers does."""

import json
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from llmtune.commands.export.tokenizer_files import update_config
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.samples import QUESTION
from llmtune.data.formats.layouts import Chat

_SET_BY_SERVER = {"date_string": "01 Jan 2000", "enable_thinking": True}  # unless a request sets them


def _overridden_options(renderer: ChatRenderer) -> list[str]:
    """Lists the template's options whose defaults a server would replace, and so change the prompt."""

    def prompt(options: dict[str, Any]) -> str:
        return renderer.text(Chat([QUESTION], None, options), add_generation_prompt=True)

    return [name for name, value in _SET_BY_SERVER.items() if prompt({name: value}) != prompt({})]


def adapt(folder: Path, renderer: ChatRenderer, config: PreTrainedConfig, has_draft_weights: bool) -> None:
    if "eos_token" not in renderer.template:  # llama.cpp stops at EOS, and at some tokens by name
        update_config(folder, {"eos_token": renderer.tokenizer.convert_ids_to_tokens(renderer.end_id)})
    for name in _overridden_options(renderer):
        for file in folder.rglob("*.jinja"):
            file.write_bytes(re.sub(rf"\b{name}\b".encode(), rb"request_\g<0>", file.read_bytes()))

    stored = json.loads((folder / "config.json").read_bytes())
    text = stored.get("text_config", stored)
    if not has_draft_weights:  # the file would announce layers that it lacks
        text |= dict.fromkeys(text.keys() & {"mtp_num_hidden_layers", "num_nextn_predict_layers"}, 0)
    if _respell(text, config.get_text_config()):
        del stored["model_type"]  # or the converter would have transformers read the file, and undo that
    (folder / "config.json").write_text(json.dumps(stored, indent=2))


def _respell(stored: dict[str, Any], config: PreTrainedConfig) -> bool:
    """Restores the publisher's keys, which converters read and transformers no longer writes."""
    if config.model_type == "gemma4_text":
        overrides: dict[str, int] = next(iter((stored.get("per_layer_config") or {}).values()), {})
        stored.setdefault("global_head_dim", overrides.get("head_dim", stored["head_dim"]))
        stored.setdefault("num_global_key_value_heads", overrides.get("num_key_value_heads"))
        return True
    if config.model_type == "nemotron_h":
        pattern = config.hybrid_override_pattern
        stored |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        stored.setdefault("norm_eps", config.layer_norm_epsilon)
        del stored["layers_block_type"]
        for name in (
            () if "E" in pattern else ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
        ):
            del stored[name]  # by which converters tell a mixture of experts
        return True
    return False
