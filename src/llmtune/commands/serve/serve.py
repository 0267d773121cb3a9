"""Runs `llmtune serve`. It prepares the model, starts the engine, and stops that again."""

import ipaddress
import logging
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from llmtune.commands.serve import folder
from llmtune.commands.serve.engines import ENGINES
from llmtune.core import console, servers
from llmtune.core.config.command_options import ServeConfig
from llmtune.core.config.values import refuse_idle
from llmtune.errors import Stopped, UsageError
from llmtune.result import Server

logger = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


def run(config: ServeConfig) -> None:
    """Serves until a signal comes, or the engine ends."""

    def stop(number: int, _: object) -> None:
        raise Stopped(number).as_exit()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup still works
            signal.signal(number, stop)
    with serving(config) as (_, process):
        console.say("Ctrl-C stops it.", "dim")
        raise UsageError(
            f"The engine has ended with status {process.wait()}. Its output above has the cause."
        )


@contextmanager
def serving(config: ServeConfig) -> Iterator[tuple[Server, subprocess.Popen[bytes]]]:
    kind = _choose_engine(config)
    engine = ENGINES[kind](config)
    name = _name(config)
    address = servers.free_address(config.host, config.port)
    with ExitStack() as stack:
        with console.showing_notices():
            if not _is_loopback(config.host):
                logger.warning("Whoever can reach %s can use the model: llmtune sets up no key.", config.host)
            scratch = stack.enter_context(folder.scratch_folder(config.cache_dir))
            prepare = folder.as_gguf if engine.takes_gguf else folder.as_transformers
            model = prepare(config, scratch / "model")
            (home := scratch / "home").mkdir()
            command = engine.command(model, name, servers.free_address(*address), home)
            logger.info("Starting %s", shlex.join(command))
        # Only transformers' server needs that folder. The others may be given relative paths.
        options = {"env": engine.environment | os.environ, "cwd": home if any(home.iterdir()) else None}
        process = stack.enter_context(servers.running(command, address, **options))
        if process.poll() is not None:
            raise UsageError(
                f"{kind} ended with status {process.returncode} before it was ready. Its output above has "
                "the cause."
            )
        server = Server(f"{address.url}/v1", name)
        console.say(f"Serving the model {name} at {server.url}", "bold")
        yield server, process


def _choose_engine(config: ServeConfig) -> str:
    model = config.model_name_or_path
    if not isinstance(model, str):
        raise UsageError("The model must be a name, a folder or the result of llmtune.train.")
    is_gguf = bool(folder.find_gguf(model))
    kind = config.engine or ("llama-server" if is_gguf or config.gguf_type else "transformers")
    if is_gguf and kind != "llama-server":
        raise UsageError(f"{model} is in GGUF, which needs --engine llama-server.")
    idle = {"bf16", "fp16"} if kind == "llama-server" else {"gguf_type", "llama_cpp_dir", "verify_gguf"}
    idle |= {"use_cpu"} if kind == "vllm" else set()
    if is_gguf:
        idle |= {
            "gguf_type",
            "verify_gguf",
            "adapter_name_or_path",
            "tokenizer_name_or_path",
            "rope_scaling",
            "quantization_bit",
        }
    refuse_idle(idle & config.model_fields_set, f"with --engine {kind}{' on a GGUF file' if is_gguf else ''}")
    if reserved := {"--host", "--port"}.intersection(word.partition("=")[0] for word in config.engine_args):
        raise UsageError(f"Give {reserved.pop()} to llmtune, before the `--`.")
    return kind


def _name(config: ServeConfig) -> str:
    """Names the model as it was given, or by its last part if that is no plain relative path."""
    if name := config.served_model_name:
        if not _NAME.fullmatch(name):
            raise UsageError("--served_model_name may have only letters, digits and . _ + - /")
        return name
    model = Path(config.model_name_or_path)
    if _NAME.fullmatch(str(model)):
        return str(model)
    return re.sub(r"[^\w.+-]+", "-", model.resolve().name).lstrip(".+-") or "model"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
