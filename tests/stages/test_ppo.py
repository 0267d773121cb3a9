import gc
import json
import statistics

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, BitsAndBytesConfig, GenerationConfig, TrainerCallback

from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.rl import advantages
from reference import curve, load_plain, logits, plain_scores, saved_weights
from sweeps import sweep
from tiny import (
    CHATS,
    FAMILIES,
    PAIRS,
    chat,
    make_model,
    make_tokenizer,
    read_records,
    save_model,
    write_records,
)

FIGURES = (
    "reward",
    "kl",
    "entropy",
    "clip_fraction",
    "value_loss",
    "explained_variance",
    "completion_length",
    "stop_rate",
)
FULL = {"finetuning_type": "full"}


def low_ids(completion_ids):
    return [statistics.fmean(token < 100 for token in ids) for ids in completion_ids]


FUNCTION = {"reward_model": None, "reward_function": low_ids}


def test_the_three_commands_chain_at_their_defaults(chat_model, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "pairs.jsonl", PAIRS)
    for command in (
        f"--stage sft --model_name_or_path {chat_model} --dataset {chats} --output_dir runs/sft",
        "--stage rm --model_name_or_path runs/sft --dataset pairs.jsonl --output_dir runs/rm",
        "--stage ppo --model_name_or_path runs/sft --reward_model runs/rm --dataset pairs.jsonl "
        "--output_dir runs/ppo",
        "runs/ppo/llmtune.yaml --output_dir runs/again",
    ):
        assert main(command.split()) == 0
    history = json.loads((tmp_path / "runs/ppo/trainer_state.json").read_text())["log_history"]
    assert history[0].keys() >= set(FIGURES)
    torch.testing.assert_close(saved_weights(tmp_path / "runs/again"), saved_weights(tmp_path / "runs/ppo"))


@pytest.mark.parametrize("flags", [{}, {"critic": "separate"}, {**FULL, "learning_rate": 3e-3}], ids=str)
def test_the_reward_rises(flags, ppo):
    model = make_model()
    model.lm_head.weight.data[:100, :8] += 0.1  # the rewarded tokens are alike, as in a trained model
    sizes = {"per_device_train_batch_size": 16, "max_steps": 96, "learning_rate": 1e-2, "ppo_kl_coef": 0.05}
    data = {"dataset": CHATS * 4, "eval_dataset": CHATS * 8, "eval_on_start": True, "eval_steps": 96}
    result = ppo(model_name_or_path=model, tokenizer=make_tokenizer(), **FUNCTION | sizes | data | flags)
    before, after = curve(result.history, "eval_reward")
    assert before < 0.35 and after > 0.6
    torch.testing.assert_close(logits(load_plain(result.output_dir)), logits(result.model), atol=1e-4, rtol=0)


def test_by_default_an_untrained_critic_does_not_weaken_the_score_at_early_tokens(ppo, monkeypatch):
    """If it did, a long completion's first tokens would learn nothing, which favours short ones."""
    estimates, whiten = [], advantages.whiten
    monkeypatch.setattr(advantages, "whiten", lambda parts: estimates.extend(parts) or whiten(parts))
    ppo(**FUNCTION, max_steps=1, max_new_tokens=16)
    assert any(len(estimate) > 8 and estimate[-1] for estimate in estimates)
    for estimate in estimates:
        torch.testing.assert_close(estimate, estimate[-1].expand_as(estimate))


def test_the_first_update_equals_a_plain_loop(ppo, sft_run, chat_model):
    """The reference is the base here, so that the KL term is not zero."""
    seen = []

    def reward(prompts, completion_ids):
        seen.extend(zip(prompts, completion_ids, low_ids(completion_ids), strict=True))
        return low_ids(completion_ids)

    flags = {
        "ref_model": chat_model,
        "temperature": 0.7,
        "ppo_kl_coef": 0.3,
        "ppo_lambda": 0.8,
        "ppo_gamma": 0.9,
    }
    flags |= {
        "ppo_score_clip": 1.2,
        "missing_eos_penalty": 0.5,
        "ppo_value_coef": 0.4,
        "critic_learning_rate": 0.5,
    }
    step = {
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.1,
        "max_steps": 1,
        "ppo_buffer_size": 1,
        **FULL,
    }
    result = ppo(reward_model=None, reward_function=reward, per_device_train_batch_size=8, **flags, **step)

    policy, reference, tokenizer = (
        load_plain(sft_run).merge_and_unload(),
        load_plain(chat_model),
        make_tokenizer(),
    )
    head = torch.zeros(32, requires_grad=True)
    scores = [score for *_, score in seen]
    logprobs, values, estimates, kls, entropies = [], [], [], [], []
    for messages, answer, score in seen:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        ids, places = torch.tensor([prompt + answer]), slice(len(prompt) - 1, -1)
        output = policy.requires_grad_()(ids, output_hidden_states=True)
        tuned, frozen = (
            torch.distributions.Categorical(logits=result.logits[0, places] / 0.7)
            for result in (output, reference(ids))
        )
        logprobs.append(tuned.log_prob(torch.tensor(answer)))
        values.append(output.hidden_states[-1][0, places] @ head)
        entropies += tuned.entropy().tolist()
        kl = (logprobs[-1] - frozen.log_prob(torch.tensor(answer))).tolist()
        score = min(max((score - statistics.fmean(scores)) / statistics.pstdev(scores), -1.2), 1.2)
        rewards = [-0.3 * token_kl for token_kl in kl]
        rewards[-1] += score - 0.5 * (answer[-1] != tokenizer.eos_token_id)
        estimates += [sum(0.72**k * gain for k, gain in enumerate(rewards[t:])) for t in range(len(answer))]
        kls.append(sum(kl))
    returns, logprobs = torch.tensor(estimates), torch.cat(logprobs)  # the values start at zero
    whitened = (returns - returns.mean()) / returns.std(correction=0)
    loss = (
        -whitened * (logprobs - logprobs.detach()).exp() + 0.4 * (torch.cat(values) - returns) ** 2 / 2
    ).mean()
    loss.backward()
    torch.optim.SGD(policy.parameters(), lr=0.1).step()

    expected = {"loss": loss.item(), "kl": statistics.fmean(kls), "entropy": statistics.fmean(entropies)}
    assert {name: result.history[0][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(result.model.state_dict(), policy.state_dict())
    torch.testing.assert_close(
        load_file(result.output_dir / "value_head.safetensors")["weight"][0], -0.5 * head.grad
    )


@pytest.mark.parametrize(
    "flags",
    [{}, FULL, {"temperature": 0.6}, {"bf16": True}, "continued", "in memory", "named"]
    + [pytest.param({name: True, "use_cpu": False}, marks=pytest.mark.cuda) for name in ("bf16", "fp16")],
    ids=str,
)
def test_the_reference_is_the_starting_policy_not_its_base(flags, ppo, train, sft_run, chat_model):
    if flags == "continued":
        flags = {"model_name_or_path": chat_model, "adapter_name_or_path": train(lora_dropout=0.5).output_dir}
    elif flags == "in memory":
        flags = {"model_name_or_path": load_plain(sft_run), "tokenizer": make_tokenizer()}
    elif flags == "named":
        flags = {"ref_model": sft_run}
    history = ppo(learning_rate=3e-3, **flags).history
    assert history[0]["kl"] == pytest.approx(0, abs=1e-5)
    assert history[0]["approx_kl"] == pytest.approx(0, abs=1e-4 if {"bf16", "fp16"} & set(flags) else 1e-9)
    assert history[0]["clip_fraction"] == 0 and history[0]["completion_length"] <= 6
    assert abs(curve(history, "kl")[-1]) > 1e-3


def test_the_models_generation_config_stays_out_of_rollouts_and_in_the_run(ppo, tmp_path):
    plain, greedy = save_model(tmp_path / "plain"), save_model(tmp_path / "greedy")
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=3.0, eos_token_id=3).save_pretrained(greedy)
    runs = [ppo(model_name_or_path=model, **FUNCTION).output_dir for model in (plain, greedy)]
    assert read_records(runs[0] / "rollouts.jsonl") == read_records(runs[1] / "rollouts.jsonl")
    assert GenerationConfig.from_pretrained(runs[1]).top_k == 1


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["llama", "gpt2", "lfm2"]))
def test_it_runs_on_every_family(family, ppo, tmp_path):
    history = ppo(model_name_or_path=save_model(tmp_path / "model", family), max_steps=2, **FUNCTION).history
    assert history[0]["approx_kl"] < 1e-9 < history[1]["approx_kl"]


@pytest.mark.parametrize(("flags", "copies"), [({}, 1), ({"critic": "separate"}, 1), (FULL, 3)], ids=str)
def test_lora_keeps_one_copy_of_the_weights(flags, copies, ppo, train, tmp_path):
    class CountCopies(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            gc.collect()
            weights = (value for value in gc.get_objects() if type(value) is torch.nn.Parameter)
            found.update(weight.data_ptr() for weight in weights if weight.shape == (32, 52))

    found, model = set(), save_model(tmp_path / "model", intermediate_size=52, num_hidden_layers=1)
    policy = train(model_name_or_path=model).output_dir
    reward = train(stage="rm", model_name_or_path=policy, dataset=PAIRS).output_dir
    ppo([CountCopies()], model_name_or_path=policy, reward_model=reward, max_steps=1, **flags)
    assert len(found) == copies


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_separate_critic_starts_as_the_reward_model_and_has_its_own_rate(method, ppo, rm_run):
    flags = {"critic": "separate", "finetuning_type": method, "ppo_score_norm": False}
    still, moving = (
        load_file(ppo(**flags, learning_rate=0, critic_learning_rate=rate).output_dir / "critic.safetensors")
        for rate in (1e-12, 1e-2)
    )
    torch.testing.assert_close(
        still["value_head.weight"], load_file(rm_run / "value_head.safetensors")["weight"]
    )
    assert all(
        not torch.allclose(still[name], moving[name]) for name in still if "proj" in name or "value" in name
    )
    assert any("q_proj" in name for name in still)


def test_stored_statistics_normalise_a_reward_models_scores(ppo, rm_run):
    """With one token and values of zero, the value loss shows the normalised scores."""
    flags = {
        "max_new_tokens": 1,
        "missing_eos_penalty": 0,
        "ppo_buffer_size": 1,
        "per_device_train_batch_size": 4,
    }
    result, stored = ppo(max_steps=1, **flags), json.loads((rm_run / "train_results.json").read_text())
    rewards = torch.tensor([line["reward"] for line in read_records(result.output_dir / "rollouts.jsonl")])
    expected = ((rewards - stored["score_mean"]) / stored["score_std"]).square().mean() / 2
    assert result.history[0]["value_loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("clip", "loss", "share"), [(None, 50, 0), (2, 2, 1)])
def test_raw_scores_are_clipped_only_when_asked(clip, loss, share, ppo):
    flags = {
        "reward_model": None,
        "reward_function": lambda completions: [10] * len(completions),
        "max_steps": 1,
    }
    log = ppo(
        ppo_score_norm=False, ppo_score_clip=clip, max_new_tokens=1, missing_eos_penalty=0, **flags
    ).history[0]
    assert (log["value_loss"], log["clipped_scores"]) == pytest.approx((loss, share))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("use_cpu", [True, pytest.param(False, marks=pytest.mark.cuda)])
def test_the_reference_and_the_reward_model_can_be_quantized(bits, use_cpu, ppo, rm_run):
    flags = {
        "ref_model_quantization_bit": bits,
        "reward_model_quantization_bit": bits,
        "micro_batch_tokens": 1,
    }
    result = ppo(dataset=[{"prompt": "Hi"}] * 4, use_cpu=use_cpu, **flags)
    lines = read_records(result.output_dir / "rollouts.jsonl")
    chats = [chat("Hi", line["answer"])["messages"] for line in lines]
    stock = BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    )
    rewards = torch.tensor([line["reward"] for line in lines])
    rounded = plain_scores(rm_run, chats, quantization_config=stock, device_map="cpu")
    nearer = 100 if bits == 4 and use_cpu else 2  # int8 rounds its inputs too, so any noise moves it
    assert nearer * (rewards - rounded).norm() < (rewards - plain_scores(rm_run, chats)).norm()
    assert abs(result.history[0]["kl"]) > 1e-4


@pytest.mark.cuda
def test_the_reference_and_the_reward_model_can_stay_on_the_cpu(ppo):
    together, apart = (
        ppo(use_cpu=False, ref_model_device=at, reward_model_device=at) for at in (None, "cpu")
    )
    for name in ("kl", "reward"):
        assert apart.history[0][name] == pytest.approx(together.history[0][name], abs=1e-3)


def test_a_policy_that_drifts_too_far_gets_a_new_rollout(ppo):
    for limit, steps in ((100, [0, 4]), (1e-6, [0, 2, 4, 6])):
        lines = read_records(ppo(target_kl=limit).output_dir / "rollouts.jsonl")
        assert sorted({line["step"] for line in lines}) == steps


def test_excessive_kl_ends_the_run_and_saves_it(ppo, caplog):
    result = ppo(ppo_max_kl=1, ppo_kl_coef=0, learning_rate=1e-2, num_train_epochs=10)
    *earlier, last = curve(result.history, "kl")
    assert max(earlier) <= 1 < last and result.steps < 80
    assert "is over --ppo_max_kl 1" in caplog.text
    torch.testing.assert_close(logits(load_plain(result.output_dir)), logits(result.model), atol=1e-4, rtol=0)


def test_a_base_model_continues_bare_prompts(ppo, base_model):
    result = ppo(model_name_or_path=base_model, dataset=[{"text": "The sea is"}] * 4, **FUNCTION)
    tokenizer = AutoTokenizer.from_pretrained(result.output_dir)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<s>Hi"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"reward_model": None}, "needs --reward_model or --reward_function"),
        ({"lora_dropout": 0.1}, "--lora_dropout cannot go with --stage ppo"),
        ({"top_p": 0.9}, "--top_p 0.9 is not supported"),
        ({"reward_label": "good"}, "--reward_label has no effect"),
        ({"reward_model_device": "cuda:99"}, "cuda:99 is not a device here"),
        ({"ref_model_quantization_bit": 3}, "should be 4 or 8"),
        ({"max_new_tokens": 5000}, "no room for a prompt"),
    ],
    ids=str,
)
def test_mistakes_are_named(flags, error, ppo):
    with pytest.raises(UsageError, match=error):
        ppo(**flags)


def test_models_that_do_not_fit_their_role_are_refused(ppo, rm_run, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["harbourmaster"])
    for part in (make_model(), tokenizer):
        part.save_pretrained(tmp_path / "other")
    with pytest.raises(UsageError, match="has another vocabulary"):
        ppo(ref_model=tmp_path / "other")
    with pytest.raises(UsageError, match="The model is a reward model"):
        ppo(model_name_or_path=rm_run)
    with pytest.raises(UsageError, match="would replace a model that the run reads"):
        ppo(output_dir=rm_run, overwrite_output_dir=True)
