"""Knows the common GPUs by name, and reads `--gpus`."""

import re
from typing import NamedTuple

from llmtune.errors import UsageError, did_you_mean

MOST_GPUS = 4096


class Gpu(NamedTuple):
    """The rates are the makers' peak figures."""

    name: str
    gibibytes: float  # that a program can use
    teraflops: float  # dense, in 16 bits with sums in fp32
    memory_rate: float  # GB/s
    link_rate: float  # GB/s to another GPU of its node, in one direction

    @property
    def capacity(self) -> int:
        return int(self.gibibytes * 2**30)


KNOWN = (
    Gpu("B200", 178.3, 2250, 8000, 900),
    Gpu("H200", 139.7, 989, 4800, 450),
    Gpu("H100", 79.1, 989, 3350, 450),
    Gpu("H100-PCIe", 79.1, 756, 2000, 50),
    Gpu("A100", 79.1, 312, 2039, 300),
    Gpu("A100-40GB", 39.3, 312, 1555, 300),
    Gpu("L40S", 44.3, 362, 864, 25),
    Gpu("A40", 44.3, 150, 696, 25),
    Gpu("A6000", 47.4, 155, 768, 25),
    Gpu("6000-Ada", 47.4, 364, 960, 25),
    Gpu("PRO-6000", 94.9, 504, 1792, 50),
    Gpu("L4", 21.9, 121, 300, 25),
    Gpu("A10", 21.9, 125, 600, 25),
    Gpu("A10G", 21.9, 70, 600, 25),
    Gpu("5090", 31.3, 209, 1792, 50),
    Gpu("4090", 23.5, 165, 1008, 25),
    Gpu("3090", 23.5, 71, 936, 25),
    Gpu("V100", 31.7, 125, 900, 150),
    Gpu("T4", 14.5, 65, 320, 12),
)
RATES_OF_OTHERS = next(gpu for gpu in KNOWN if gpu.name == "A6000")


class Gpus(NamedTuple):
    count: int  # type: ignore[assignment]
    gpu: Gpu

    @classmethod
    def parse(cls, text: str) -> "Gpus":
        """Reads `8xH100`, `2 x RTX 4090`, `A100-80GB` or `2x48GB`. A size may follow a name."""
        count, name = re.fullmatch(r"\s*(?:(\d{1,9})\s*[x*])?(.*)", text, re.I | re.S).groups("1")  # type: ignore[union-attr]
        if not 1 <= int(count) <= MOST_GPUS:
            raise UsageError(f"--gpus takes from 1 to {MOST_GPUS:,} GPUs, not {count}.")
        by_key = {_key(gpu.name): gpu for gpu in KNOWN}
        if gpu := by_key.get(_key(name)):
            return cls(int(count), gpu)
        if (sized := re.fullmatch(r"(|.*[\s_-])(\d{1,4}(?:\.\d+)?)\s*G(i?)B?\s*", name, re.I)) and float(
            sized[2]
        ):
            gibibytes = float(sized[2]) if sized[3] else float(sized[2]) * 1e9 / 2**30
            if not (key := _key(sized[1])):
                return cls(int(count), RATES_OF_OTHERS._replace(name=name.strip(), gibibytes=gibibytes))
            if gpu := by_key.get(key):
                is_usual = gibibytes <= gpu.gibibytes < 1.1 * gibibytes
                return cls(
                    int(count), gpu if is_usual else gpu._replace(name=name.strip(), gibibytes=gibibytes)
                )
        names = [gpu.name for gpu in KNOWN]
        raise UsageError(
            f"--gpus does not know {name.strip()!r}.{did_you_mean(name.strip().upper(), names)} "
            f"Give a size, as in 2x48GB, or one of: {', '.join(names)}."
        )

    def __str__(self) -> str:
        return f"{self.count}x{self.gpu.name}"


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|[\s_-]", "", name.lower())
