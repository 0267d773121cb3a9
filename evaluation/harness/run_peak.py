"""Trains with llmtune, and reports the highest resident memory of any process from the first step on."""

import ctypes
from pathlib import Path

from transformers import TrainerCallback

import llmtune
from harness.job import new_output_dir, receive_job, write_result

MADV_PAGEOUT = 21


class PeakMeter(TrainerCallback):
    """Has each process append its peak to a file."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Gives back the pages of the weights' files, so that only those that training reads are counted."""
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/blobs/" in line or line.endswith(".safetensors"):
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_PAGEOUT)
        Path("/proc/self/clear_refs").write_text("5")

    def on_train_end(self, *_: object, **__: object) -> None:
        with self._file.open("a") as file:
            print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0], file=file)


job, peaks = receive_job(), Path(new_output_dir(), "kibibytes.txt")
llmtune.train(callbacks=[PeakMeter(peaks)], output_dir=new_output_dir(), **job.flags)
write_result({"peak_bytes": 1024 * max(map(int, peaks.read_text().split()))})
