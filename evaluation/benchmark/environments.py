"""Installs each older peer from PyPI into an environment of its own, with the torch that llmtune has."""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from benchmark.works import FACTORY, OLD_TRL, TRL

RUNNER = {"llmtune": "llmtune", TRL: "trl", FACTORY: "factory", OLD_TRL: "old_trl"}

# LLaMA-Factory needs trl 0.24, the last with PPO, so the two share one.
_PACKAGE = {FACTORY: "llamafactory==0.9.5", OLD_TRL: "llamafactory==0.9.5"}
# Text runs never use these, and the first two would replace torch.
_LEFT_OUT = {"torchaudio", "torchvision", "gradio", "av", "modelscope", "fastapi", "uvicorn", "sse-starlette"}


def python_for(tool: str, folder: Path) -> Path:
    if tool in ("llmtune", TRL):  # llmtune depends on that very trl
        return Path(sys.executable)
    environment = folder / _PACKAGE[tool].replace("==", "-")
    python = environment / "bin" / "python"
    if not (done := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", _PACKAGE[tool]], check=True)
        (package,) = metadata.distributions(name=_PACKAGE[tool].partition("==")[0], path=[str(site)])
        required = (Requirement(line) for line in package.requires)
        needed = [
            str(each)
            for each in required
            if each.name not in _LEFT_OUT and (not each.marker or each.marker.evaluate({"extra": ""}))
        ]
        torch = f"torch=={metadata.version('torch').partition('+')[0]}"
        subprocess.run([*pip, "--no-warn-conflicts", torch, "peft", "bitsandbytes", *needed], check=True)
        (site / "torchaudio.py").touch()  # it is imported all the same
        done.touch()
    return python
