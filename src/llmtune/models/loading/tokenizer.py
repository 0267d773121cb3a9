"""Opens a tokenizer, and supplies the special tokens that it lacks. No id that the model knows changes."""

import copy
import logging
from typing import Any

from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from llmtune.core import compat
from llmtune.core.config.model_options import ModelOptions
from llmtune.errors import UsageError
from llmtune.models import families
from llmtune.models.loading.locations import Location, find_file, from_pretrained, locate, read_json

logger = logging.getLogger(__name__)

_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_COMMON_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")


def open_tokenizer(default: Location | None, options: ModelOptions) -> PreTrainedTokenizerBase:
    requested = options.tokenizer_name_or_path
    if isinstance(requested, PreTrainedTokenizerBase):
        tokenizer = copy.deepcopy(requested)  # the run may give it a template
    elif requested is not None and not isinstance(requested, str):
        raise UsageError(
            f"The tokenizer must be a name or a transformers tokenizer, not {type(requested).__name__}."
        )
    elif requested:
        tokenizer = _load(families.native(locate(requested, None, options), options)[0], options)
    elif default:
        tokenizer = _load(default, options)
    else:
        raise UsageError("The model in memory has no name to find its tokenizer by. Pass tokenizer=... too.")
    compat.mend_tokenizer(tokenizer)
    return tokenizer


def supply_special_tokens(tokenizer: PreTrainedTokenizerBase, *configs: Any) -> None:
    """Fills in missing end and pad tokens, and corrects their ids in the model's `configs`."""
    for config in configs:
        # The first LLaMA conversions give their opening token as the end, and -1 for padding.
        if getattr(config, "pad_token_id", None) == -1:
            config.pad_token_id = None
            if config.eos_token_id == tokenizer.bos_token_id != tokenizer.eos_token_id:
                config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    if tokenizer.eos_token_id is None:
        vocabulary = tokenizer.get_vocab()
        known = [*_declared_ends(tokenizer, *configs), *(end for end in _COMMON_ENDS if end in vocabulary)]
        if known:
            tokenizer.eos_token = known[0]
            logger.info("The tokenizer names no end token, so %s is taken.", known[0])
    if tokenizer.pad_token_id is None and tokenizer.eos_token_id is not None:
        tokenizer.pad_token = tokenizer.eos_token  # for whoever loads the run: llmtune needs none


def _declared_ends(tokenizer: PreTrainedTokenizerBase, *configs: PreTrainedConfig) -> list[str]:
    declared = (getattr(config, "eos_token_id", None) for config in configs)
    ids = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
    return tokenizer.convert_ids_to_tokens([token for token in ids if token in range(len(tokenizer))])


def _load(at: Location, options: ModelOptions) -> PreTrainedTokenizerBase:
    stored, kind, repairs = read_json(at, "tokenizer_config.json", options), AutoTokenizer, {}
    name = stored.get("tokenizer_class") or ""
    if name.lower().startswith("llamatokenizer") and (
        name.startswith("LLaMA") or stored.get("eos_token") == ""
    ):
        logger.info("%s has an early LLaMA tokenizer config, which is repaired.", at.name)
        kind, repairs = LlamaTokenizer, _LLAMA_TOKENS | {"add_bos_token": True}
    tokenizer = from_pretrained(kind.from_pretrained, "tokenizer", at, options, **repairs)
    # From a folder without tokenizer files, transformers builds an empty tokenizer rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{at.name} has no tokenizer. Name one with --tokenizer_name_or_path.")
    if tokenizer.is_fast and not options.use_fast_tokenizer:
        tokenizer = _slow(tokenizer, at, options)
    if type(tokenizer) is SentencePieceBackend:  # saved without this, it would lose its BOS
        tokenizer.init_kwargs["special_tokens_pattern"] = tokenizer.special_tokens_pattern
    return tokenizer


def _slow(fast: PreTrainedTokenizerBase, at: Location, options: ModelOptions) -> PreTrainedTokenizerBase:
    """Builds the SentencePiece tokenizer, because transformers ignores `use_fast`."""
    if not (file := find_file(at, "tokenizer.model", options)):
        raise UsageError(f"--use_fast_tokenizer false has no effect: {at.name} has only a fast tokenizer.")
    return SentencePieceBackend(
        vocab_file=str(file),
        added_tokens_decoder=fast.added_tokens_decoder,
        chat_template=fast.chat_template,
        special_tokens_pattern="bos" if fast.encode("")[:1] == [fast.bos_token_id] else "none",
        **fast.special_tokens_map,
    )
