"""Says what the first ChatGLM cannot be trained on, and puts its export back into the published layout."""

import logging
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from llmtune.core.config.model_options import ModelOptions
from llmtune.data.chat.instructions import instructions_of
from llmtune.errors import UsageError
from llmtune.models.families.first_chatglm.modeling import FirstGlmConfig
from llmtune.models.families.quirks import Quirks
from llmtune.models.loading.locations import Location, find_file, need_file, read_json

logger = logging.getLogger(__name__)

_PUBLISHED = ("config.json", "tokenizer_config.json", "ice_text.model")
_CODE = ("configuration_chatglm.py", "modeling_chatglm.py", "tokenization_chatglm.py", "quantization.py")
_USAGE = """from transformers import AutoModel, AutoTokenizer  # of the version that ChatGLM-6B asks for

folder = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModel.from_pretrained(folder, trust_remote_code=True).half().cuda()
reply, history = model.chat(tokenizer, "Hello")"""


class FirstGlmQuirks(Quirks):
    model_type, takes_ptuning = FirstGlmConfig.model_type, True
    card_imports = ("import llmtune.models.first_glm  # transformers lacks this architecture",)
    export_usage = _USAGE

    def check_loss_on_prompts(self) -> None:
        raise UsageError(
            "The first ChatGLM reads its prompt both ways, and so would see the tokens that --stage pt or "
            "--train_on_prompt has it predict. Train it on completions."
        )

    def finish_export(self, folder: Path, tokenizer: PreTrainedTokenizerBase, options: ModelOptions) -> None:
        """Gives an export the original's config, tokenizer and code, so that it loads wherever that does."""
        for name in instructions_of(tokenizer):
            logger.warning("ChatGLM-6B's own code has no place for --%s. Put it before each chat.", name)
        at = Location(**self.config.published or {})
        if not (at.revision or Path(at.name).is_dir()):
            raise UsageError(
                f"An export of ChatGLM-6B takes the files of the original, and {at.name} is gone."
            )
        original = read_json(at, "config.json", options)
        exported = read_json(Location(str(folder)), "config.json", options)
        if exported["vocab_size"] != original["vocab_size"] or not exported["tie_word_embeddings"]:
            raise UsageError(
                "ChatGLM-6B's own code cannot load new tokens, or an lm_head that was trained apart."
            )
        for name in ("tokenizer.json", "chat_template.jinja"):
            (folder / name).unlink(missing_ok=True)
        files = [need_file(at, name, options) for name in _PUBLISHED]
        files += filter(None, (find_file(at, name, options) for name in _CODE))
        for file in files:
            shutil.copyfile(file, folder / file.name)
