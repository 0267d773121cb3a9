"""Starts the web app as a user does, and gives its jobs a queue of their own."""

import http.client
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil
import yaml
from filelock import FileLock

from llmtune.apps.ui.jobs import Job, State


class App:
    def __init__(self, folder):
        self.folder, self.process = folder, None

    def start(self):
        words = [sys.executable, "-m", "llmtune", "ui", self.folder, "--port", "0"]
        variables = {"XDG_CACHE_HOME": str(self.folder.parent / "queue"), "OMP_NUM_THREADS": "1"}
        variables |= {"HF_DATASETS_CACHE": str(self.folder.parent / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        self.process = subprocess.Popen(words, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
        self.process.stdout.readline()
        self.link = self.process.stdout.readline().strip()
        self.url, self.port, self.token = re.fullmatch(
            r"(http://127.0.0.1:(\d+))/\?token=(.+)", self.link
        ).groups()
        return self

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def close(self):
        """Also ends the jobs, which would outlive the app."""
        self.process.terminate()
        self.process.wait(30)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.cwd() == str(self.folder):
                    process.kill()
        self.process.stdout.close()

    def ask(self, path, method="GET", **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(
                method, path, headers={name.replace("_", "-"): headers[name] for name in headers}
            )
            response = connection.getresponse()
            response.text = b"" if response.status == 101 else response.read().decode()
            return response


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.1)
    return found


@contextmanager
def waiting_job(root, run, command, settings):
    """Holds a job in the queue, as its runner would."""
    job = Job(root / run, command)
    job.save(State("queued", str(root), 1, time.time_ns(), 0))
    job.file("settings.yaml").write_text(yaml.safe_dump(settings))
    with FileLock(job.file("lock")):
        yield
