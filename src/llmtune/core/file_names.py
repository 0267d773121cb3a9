"""Names the files and folders that llmtune writes into a run. docs/runs.md describes each."""

import re

MANIFEST = "llmtune.yaml"
RESULTS = "train_results.json"  # written last, so it marks a run as finished
SWEEP = "llmtune_sweep.json"  # marks a folder as a sweep, whose trials are the runs in it
EXPORT_RECORD = "llmtune_export.json"
DIGESTS = "llmtune_digests.json"
CHECKPOINT_RECORD = "checkpoint.json"
TRAINER_STATE = "trainer_state.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

VALUE_HEAD = "value_head.safetensors"
CRITIC = "critic.safetensors"
HYPERNET = "hypernet.safetensors"
PREFIX_ENCODER = "prefix_encoder.safetensors"  # peft saves only the keys and values that it gives
KEPT_BASE = "base"  # a run's own copy of a base that is changed, or could change or vanish
# In turn, trl and LLaMA-Factory, DeepSpeed-Chat, OpenRLHF, Safe RLHF and transformers name a head so.
REWARD_HEAD = re.compile(
    r"(?:base_model\.model\.)?(?:v_head\.summary|v_head|value_head|score_head|score|classifier)\.(weight|bias)"
)

METRICS = "metrics.jsonl"
JACKKNIFE = "eval_jackknife.json"
ROLLOUTS = "rollouts.jsonl"
WARNINGS = "llmtune_warnings.json"
TRAINED_RECORDS = "trained_records.npy"  # hashes of them, for `llmtune eval`
SAMPLES = "samples.txt"
REPORT = "report.html"
PLOT = "training_loss.png"
EVALUATIONS = "llmtune_eval"

PARENTS = ".parents"  # links to the runs that this one reads, so that it can resume without them
CHILDREN = ".children"  # lists the runs that read this one
SENT_ADAPTERS = ".vllm"  # for the servers that sample to read, while the run trains
LOCK = ".llmtune.lock"  # a process holds it while it writes to the run
FINAL = ".final"  # the final files are complete once they are in here, and then move out one at a time
REPLACED = ".replaced"  # a finished run waits in here until its replacement has saved
