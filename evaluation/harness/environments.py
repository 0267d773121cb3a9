"""Installs LLaMA-Factory from PyPI into an environment of its own, with the torch that llmtune has.

It needs trl 0.24, so that version's PPO runs there too.
"""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_PACKAGE, _VERSION = "llamafactory", "0.9.5"
# Text runs never use these, and the first two would replace torch.
_LEFT_OUT = {"torchaudio", "torchvision", "gradio", "av", "modelscope", "fastapi", "uvicorn", "sse-starlette"}


def factory_python(folder: Path) -> Path:
    environment = folder / f"{_PACKAGE}-{_VERSION}"
    python, marker = environment / "bin" / "python", environment / "installed"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", f"{_PACKAGE}=={_VERSION}"], check=True)
        (package,) = metadata.distributions(name=_PACKAGE, path=[str(site)])
        needed = [
            str(requirement)
            for requirement in map(Requirement, package.requires)
            if requirement.name not in _LEFT_OUT
            and (not requirement.marker or requirement.marker.evaluate({"extra": ""}))
        ]
        torch = f"torch=={metadata.version('torch').partition('+')[0]}"
        subprocess.run([*pip, "--no-warn-conflicts", torch, "peft", "bitsandbytes", *needed], check=True)
        (site / "torchaudio.py").touch()  # it is imported all the same
        marker.touch()
    return python
