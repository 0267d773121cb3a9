"""Builds the command of each server that `--engine` can name."""

import importlib.util
import logging
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from llmtune.commands.export.gguf.llama_cpp import LlamaCpp
from llmtune.commands.serve.folder import Prepared
from llmtune.core.config.command_options import ServeConfig
from llmtune.core.servers import Address, find_program
from llmtune.errors import UsageError

logger = logging.getLogger(__name__)


class ServerEngine(ABC):
    """Its constructor says what to install if the server is missing, and so runs before any long work."""

    takes_gguf: ClassVar = False
    environment: ClassVar[dict[str, str]] = {}  # defaults

    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self._program = self.find()

    @abstractmethod
    def find(self) -> list[str]: ...

    @abstractmethod
    def flags(self, model: Prepared, name: str, folder: Path) -> list[str]:
        """Returns the flags for the model. The server runs in `folder`, which is empty."""

    def command(self, model: Prepared, name: str, address: Address, folder: Path) -> list[str]:
        listening = ["--host", address.host, "--port", str(address.port)]
        return [*self._program, *self.flags(model, name, folder), *listening, *self.config.engine_args]

    def _length(self, flag: str) -> list[str]:
        return [flag, str(self.config.cutoff_len)] if self.config.cutoff_len else []

    def _common(self, model: Prepared) -> list[str]:
        trust = ["--trust-remote-code"] if self.config.trust_remote_code else []
        return ["--dtype", model.dtype, *self._length("--max-model-len"), *trust]


class Transformers(ServerEngine):
    def find(self) -> list[str]:
        if not all(map(importlib.util.find_spec, ("fastapi", "openai", "uvicorn"))):
            raise UsageError(
                "--engine transformers needs its server's packages: pip install 'transformers[serving]'"
            )
        # With -P, a model's name cannot shadow a module.
        return [sys.executable, "-P", "-m", "llmtune.commands.serve.transformers_server", "serve"]

    def flags(self, model: Prepared, name: str, folder: Path) -> list[str]:
        # This server knows a model only by the path that it was given.
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(model.path)
        return [name, *self._common(model), *(["--device", "cpu"] if self.config.use_cpu else [])]


class Vllm(ServerEngine):
    environment: ClassVar = {"VLLM_NO_USAGE_STATS": "1"}

    def find(self) -> list[str]:
        if not (program := find_program("vllm")):
            raise UsageError(
                "--engine vllm needs the program vllm: pip install vllm. It may be in an environment of its "
                "own, if that is on the PATH."
            )
        return [program, "serve"]

    def flags(self, model: Prepared, name: str, folder: Path) -> list[str]:
        flags = [str(model.path), "--served-model-name", name, *self._common(model)]
        if any(word.replace("_", "-").startswith("--tool-call-parser") for word in self.config.engine_args):
            return [*flags, "--enable-auto-tool-choice"]
        if '<tool_call>\n{"name"' in model.written_call:
            return [*flags, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        if model.written_call:
            logger.info(
                "For tool calls, end the command with `-- --tool-call-parser NAME`, as vLLM names this "
                "model's."
            )
        return flags


class LlamaServer(ServerEngine):
    takes_gguf = True

    def find(self) -> list[str]:
        return LlamaCpp(self.config.llama_cpp_dir, self.config.cache_dir).programs("llama-server")

    def flags(self, model: Prepared, name: str, folder: Path) -> list[str]:
        device = ["--device", "none"] if self.config.use_cpu else []
        return [
            "--model",
            str(model.path),
            "--alias",
            name,
            "--jinja",
            "--repeat-penalty",
            "1",
            *self._length("--ctx-size"),
            *device,
        ]


ENGINES: dict[str, type[ServerEngine]] = {
    "transformers": Transformers,
    "vllm": Vllm,
    "llama-server": LlamaServer,
}
