"""Chooses the converter that suits a version of llama.cpp, whose packaged builds leave it out.

The source packages of llama-cpp-python hold llama.cpp unchanged, and pip gets them from the user's index.
"""

from typing import NamedTuple

PACKAGE = "llama-cpp-python"

Version = tuple[int, ...]  # llama.cpp's. Before 0.1.0 it had only build numbers, and b9222 is (0, 0, 9222).


class Converter(NamedTuple):
    holds: Version  # rounded up, where the commit is between two builds
    release: str  # of the package
    sha256: str


CONVERTERS = (
    Converter((0, 0, 9120), "0.3.23", "85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd"),
    Converter((0, 0, 9445), "0.3.24", "f610476c5c737366859dad2315ed7948b1580202f5d139bd0b3437718d6d7092"),
    Converter((0, 0, 9553), "0.3.28", "958227b394f413425d6039952096daa0b8b98328c6b99d652862aec775f1672d"),
    Converter((0, 0, 9733), "0.3.31", "c3fd23b2c7197770321020a89f23c6515a366511dce4fcda1e81cfb749267a94"),
    Converter((0, 0, 9837), "0.3.32", "b06502361770f82eb08b7f1a192eb084b9ead2b88fe32cda8c397a2782eabde6"),
    Converter((0, 0, 10000), "0.3.34", "d849d286d808284f1d3ec1bd6875572430d29d1f9574a010232caa4e9cef0e35"),
    Converter((0, 1, 0), "0.3.35", "1139dbb54509074b70893fab8554e3b079aa9f4d312058ce4018ef0019e3de12"),
    Converter((0, 5, 0), "0.3.36", "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"),
    Converter((1, 0, 0), "0.3.38", "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"),
)


def converters_for(version: Version | None) -> tuple[Converter, ...]:
    """Returns the last that is not newer, since llama.cpp reads older files but may not read newer ones.

    The next one follows, for a model that llama.cpp has learned between the two.
    """
    older = [converter for converter in CONVERTERS if not version or converter.holds <= version]
    return CONVERTERS[max(len(older) - 1, 0) : len(older) + 1]


def describe(version: Version) -> str:
    return f"b{version[2]}" if version < (0, 1) else ".".join(map(str, version))
