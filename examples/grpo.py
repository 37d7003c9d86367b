"""Trains SmolLM2-135M with GRPO to answer in digits. TRL is the trainer, and paceline makes the rollouts.

Needs `pip install trl`. It runs on a CPU in about two minutes.
"""

import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from paceline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [f"The number of {things} is" for things in ("apples", "stars", "books", "cats")]

llm = LLM(MODEL, dtype="float32", max_model_len=64, enable_sleep_mode=True, seed=0)
gaps: list[float] = []  # in each step, the largest difference between the two sides' log-probabilities


def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
    llm.wake_up()
    llm.update_weights(trainer.model.named_parameters())
    results = llm.generate(prompts, SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0), use_tqdm=False)
    llm.sleep(level=2)  # on a GPU, the trainer now has its memory
    replies = [result.outputs[0] for result in results]
    batch = {
        "prompt_ids": [result.prompt_token_ids for result in results],
        "completion_ids": [list(reply.token_ids) for reply in replies],
        "logprobs": [
            [at[id].logprob for id, at in zip(r.token_ids, r.logprobs, strict=True)] for r in replies
        ],
    }
    gaps.append(max(gap(trainer.model, *row) for row in zip(*batch.values(), strict=True)))
    return batch


@torch.no_grad()
def gap(model: torch.nn.Module, prompt: list[int], completion: list[int], logprobs: list[float]) -> float:
    logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(completion)), completion].cpu()
    return (expected - torch.tensor(logprobs)).abs().max().item()


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder,
        max_steps=10,
        learning_rate=5e-5,
        per_device_train_batch_size=16,
        num_generations=8,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(MODEL, share_of_digits, settings, dataset, rollout_func=rollout)
    trainer.train()

rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
for step, (reward, largest_gap) in enumerate(zip(rewards, gaps, strict=True), 1):
    print(f"step {step}: reward {reward:.2f}, log-probabilities differ by {largest_gap:.0e}")
