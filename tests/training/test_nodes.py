"""Two nodes of two processes each, in network namespaces. One is lost, and the same command resumes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import llmtune
from forking import forks, printed
from processes import as_flags, finish, start
from reference import curve, saved_weights
from tiny import CHATS, read_records, write_records

pytestmark = pytest.mark.nodes

FLAGS = {
    "max_steps": 6,
    "save_steps": 2,
    "save_total_limit": 1,
    "logging_steps": 1,
    "finetuning_type": "full",
}
FLAGS |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "bf16": False, "use_cpu": True}
ENGINES = {
    "ddp": {},
    "zero2": {"deepspeed": "zero2"},
    "zero3": {"deepspeed": "zero3"},
    "fsdp": {"fsdp": True},
    "hybrid": {"fsdp": "hybrid_shard"},
}
# The step at which a node is lost, and that of the checkpoint which must then be resumed.
STEPS = {"step": (4, 2), "shards": (4, 2), "publish": (4, 2), "commit": (6, 6), "move_in": (6, None)}
COVERING = [
    ("zero3", "shared", "step", 1),
    ("fsdp", "shared", "shards", 1),
    ("hybrid", "separate", "step", 0),
    ("zero2", "separate", "publish", 1),
    ("ddp", "separate", "commit", 1),
]
MATRIX = [
    *((engine, disks, "shards", 1) for engine in ENGINES for disks in ("shared", "separate")),
    *(("ddp", disks, moment, 0) for disks in ("shared", "separate") for moment in STEPS),
    ("ddp", "separate", "move_in", 1),
]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Cluster:
    """The namespaces have one link, to each other. Each node has a working folder, for its own disk."""

    def __init__(self):
        self.nodes = [
            {
                "namespace": f"llmtune-{os.getpid()}-{node}",
                "link": f"node{node}",
                "address": f"10.0.0.{node + 1}",
            }
            for node in range(2)
        ]

    def build(self):
        for node in self.nodes:
            ip("netns", "add", node["namespace"])
        first, second = ([node["link"], "netns", node["namespace"]] for node in self.nodes)
        ip("link", "add", *first, "type", "veth", "peer", "name", *second)
        for node in self.nodes:
            ip("-n", node["namespace"], "address", "add", f"{node['address']}/24", "dev", node["link"])
            ip("-n", node["namespace"], "link", "set", "lo", "up")

    def remove(self):
        for node in self.nodes:
            subprocess.run(["ip", "netns", "delete", node["namespace"]], capture_output=True)

    def set_link(self, number, state):
        ip("-n", self.nodes[number]["namespace"], "link", "set", self.nodes[number]["link"], state)

    def cut_power(self, number, pids):
        """The link goes first, so that the other node never hears of a closed connection."""
        self.set_link(number, "down")
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def cluster():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    cluster = Cluster()
    try:
        cluster.build()
    except subprocess.CalledProcessError as error:
        cluster.remove()
        pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
    for number in range(2):
        cluster.set_link(number, "up")
    yield cluster
    cluster.remove()


@pytest.fixture(scope="module")
def server():
    with forks() as server:
        yield server


@pytest.fixture(scope="module")
def unbroken(chat_model, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    flags = {"dataset": chats, "output_dir": folder / "run", "cache_dir": folder, **FLAGS}
    return llmtune.train(model=chat_model, per_device_train_batch_size=4, **flags)


@pytest.fixture
def job(cluster, server, chat_model, chats, tmp_path):
    class Job:
        def __init__(self, disks, **changes):
            folders = [tmp_path / ("disk" if disks == "shared" else f"disk{node}") for node in range(2)]
            for folder, node in zip(folders, cluster.nodes, strict=True):
                folder.mkdir(exist_ok=True)
                node["folder"] = folder
            self.copies, self.halted = [folder / "run" for folder in folders], tmp_path / "halted"
            paths = {"model": chat_model, "dataset": chats, "output_dir": "run", "cache_dir": "cache"}
            self.words = as_flags(FLAGS | paths | {"per_device_train_batch_size": 1} | changes)

        def start(self, ranks=2, **mishap):
            self.logs = tmp_path / f"logs{len(list(tmp_path.glob('logs*')))}"
            plan = {"words": self.words, "halted": self.halted, **mishap}
            return server.start("in_rank:run_command", plan, self.logs, ranks, cluster.nodes)

        def run(self, status=0, ranks=2, **mishap):
            statuses = server.wait(self.start(ranks, **mishap), seconds=120)
            assert statuses == [status] * 2 * ranks, [log[-3000:] for log in printed(self.logs)]
            return printed(self.logs)

        def lose(self, victim, moment, step):
            """Returns what the other node's ranks print, all of which must end by themselves."""
            pids = self.start(victims=[2 * victim, 2 * victim + 1], moment=moment, step=step)
            wait_until(lambda: self.halted.exists() or any(server.statuses(pids)))
            assert self.halted.exists(), printed(self.logs)
            saved = {"publish": f"checkpoint-{step}", "commit": ".final", "move_in": "train_results.json"}
            if moment in saved and self.copies[0] != self.copies[1]:
                wait_until((self.copies[1 - victim] / saved[moment]).exists)
            cluster.cut_power(victim, pids[2 * victim :][:2])
            survivors = slice(2 - 2 * victim, 4 - 2 * victim)
            assert server.wait(pids[survivors], seconds=40) == [1, 1], printed(self.logs)
            cluster.set_link(victim, "up")
            return printed(self.logs)[survivors]

    return Job


def wait_until(is_true, seconds=180):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_nothing_lost(copies, unbroken):
    for run in copies:
        torch.testing.assert_close(saved_weights(run), saved_weights(unbroken.output_dir), atol=1e-5, rtol=0)
        assert curve(read_records(run / "metrics.jsonl")) == pytest.approx(curve(unbroken.history), abs=1e-4)
        assert [summary.status for summary in llmtune.list_runs(run)] == ["finished"]


@pytest.mark.parametrize(
    ("engine", "disks", "moment", "victim"),
    [
        pytest.param(*case, marks=[] if case in COVERING else [pytest.mark.matrix])
        for case in dict.fromkeys(COVERING + MATRIX)
    ],
)
def test_a_lost_node_is_named_and_the_same_command_resumes(engine, disks, moment, victim, job, unbroken):
    job, (step, saved_step) = job(disks, **ENGINES[engine]), STEPS[moment]
    for log in job.lose(victim, moment, step):
        assert any(f"error: Rank {2 * victim + rank} on " in log for rank in (0, 1)), log
        assert "no longer answers" in log and "Traceback" not in log, log
    expected = f"at step {saved_step}." if saved_step else "Only the final save was left"
    assert expected in job.run()[0]
    assert_nothing_lost(job.copies, unbroken)


def test_one_ranks_error_reaches_every_node(job):
    logs = job("shared").run(status=1, victims=[3], moment="step", step=1, error="a bad kernel")
    assert all("Rank 3 on " in log and "has failed: a bad kernel" in log for log in logs[:3]), logs


def test_nodes_with_different_data_are_refused(job):
    job = job("separate", dataset="chats.jsonl")
    for run, records in zip(job.copies, (CHATS, CHATS[::-1]), strict=True):
        write_records(run.with_name("chats.jsonl"), records)
    assert all("--dataset differs between rank 0 and rank 2" in log for log in job.run(status=2))


@pytest.mark.matrix
def test_a_first_save_that_only_one_node_completes_starts_again(job, unbroken):
    job = job("separate", deepspeed="zero2")
    job.lose(1, "publish", 2)
    assert "not every node has saved it" in job.run()[0]
    assert_nothing_lost(job.copies, unbroken)


@pytest.mark.matrix
@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_separate_disks_resume_on_other_processes_once_their_shards_are_joined(engine, job, unbroken):
    job = job("separate", **ENGINES[engine])
    job.lose(1, "step", 4)
    job.copies[1].rename(aside := job.copies[1].with_name("aside"))
    assert all("no checkpoint in common" in log for log in job.run(status=2))
    aside.replace(job.copies[1])
    assert all("a shard that another node saved" in log for log in job.run(status=2, ranks=3))
    for source, target in (job.copies, job.copies[::-1]):
        shutil.copytree(source / "checkpoint-2", target / "checkpoint-2", dirs_exist_ok=True)
    assert "at step 2." in job.run(ranks=3)[0]
    assert_nothing_lost(job.copies, unbroken)


@pytest.mark.matrix
@pytest.mark.parametrize(("rendezvous", "victim"), [("static", 1), ("c10d", 0)])
def test_torchrun_ends_within_the_real_limits_and_resumes(rendezvous, victim, job, cluster, unbroken):
    job, first = job("separate", deepspeed="zero2"), cluster.nodes[0]["address"]

    def torchrun(number, **mishap):
        node = cluster.nodes[number]
        flags = {
            "nnodes": 2,
            "nproc_per_node": 2,
            "local_addr": node["address"],
            "rdzv_endpoint": f"{first}:29500",
        }
        flags |= {"rdzv_backend": rendezvous, "rdzv_conf": f"is_host={number == 0}", "node_rank": number}
        plan = json.dumps({"words": job.words, "halted": str(job.halted), "real_limits": True, **mishap})
        inside = ["ip", "netns", "exec", node["namespace"], "env", f"GLOO_SOCKET_IFNAME={node['link']}"]
        words = ["-m", "torch.distributed.run", *as_flags(flags), "-m", "in_rank", plan]
        return start(*words, prefix=inside, cwd=node["folder"])

    agents = [
        torchrun(node, victims=[2 * victim, 2 * victim + 1], moment="shards", step=4) for node in (0, 1)
    ]
    wait_until(lambda: job.halted.exists() or any(agent.poll() for agent in agents))
    lost = psutil.Process(agents[victim].pid)
    cluster.cut_power(victim, [process.pid for process in (lost, *lost.children(recursive=True))])
    began, done = time.monotonic(), finish(agents[1 - victim], seconds=240)
    print(f"The other node ended after {time.monotonic() - began:.0f} s.", file=sys.stderr)
    status = 1 if rendezvous == "static" else -signal.SIGKILL  # it hangs without its store
    assert done.returncode == status and "no longer answers" in done.stderr, done.stderr
    finish(agents[victim])
    cluster.set_link(victim, "up")
    for done in map(finish, [torchrun(0), torchrun(1)]):
        assert done.returncode == 0, done.stderr
    assert_nothing_lost(job.copies, unbroken)
