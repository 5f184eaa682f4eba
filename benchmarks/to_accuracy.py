"""Wall time, from the command, until the quickstart's held-out accuracy reaches 0.9.

    python benchmarks/to_accuracy.py [--seeds 0 1 2] [--patience 6] [--only etude|trl]

Both trainers have the recipe's tasks, reward, batch, LoRA and rate, and are scored greedily on its 128 held-out tasks
after every fifth step from the 15th on. The time that scoring takes is left out for both.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time

from step import KEEP_FREED_MEMORY
from watching import MODEL

GOAL, FIRST, EVERY, MOST_STEPS = 0.9, 15, 5, 60


def report(step, accuracy, scoring_seconds):
    print("\nscored", json.dumps([step, accuracy, scoring_seconds]), flush=True)


def recipe(seed, folder):
    from etude.config.loading import load_config

    return load_config(
        "quickstart", ["optim.lr=3e-4", f"run.seed={seed}", f"run.steps={MOST_STEPS}", f"run.dir={folder}/run"]
    )


def be_etude(seed, folder):
    from etude import train
    from etude.cli.process import keep_freed_memory
    from etude.config.loading import replace
    from etude.training import loop

    evaluate = loop.evaluate

    def score(run, step):
        if step < FIRST:
            return {}
        line = evaluate(run, step)
        report(step, line["val/reward"], line["time/eval"])
        return line

    loop.evaluate = score
    keep_freed_memory()
    train(replace(recipe(seed, folder), {"run.eval_every": EVERY}))


def be_trl(seed, folder):
    """In the set-up of step.py."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from etude.loading.plan import make_plan
    from etude.rewards import math_answer
    from etude.types import Task

    plan = make_plan(recipe(seed, folder))
    config, tokenizer = plan.config, transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts, replies, length = config.data.rollout_batch_size, config.rollout.group_size, config.rollout.max_new_tokens

    def chat(task):
        return [{"role": "user", "content": task.prompt}]

    def reward(completions, answer, **_):
        return [math_answer(own[0]["content"], Task("", gold)) for own, gold in zip(completions, answer, strict=True)]

    class Scoring(transformers.TrainerCallback):
        @torch.no_grad()
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step >= FIRST and state.global_step % EVERY == 0:
                started, tasks = time.perf_counter(), plan.validation
                inputs = tokenizer.apply_chat_template(
                    list(map(chat, tasks)), add_generation_prompt=True, padding=True, return_tensors="pt"
                ).to(model.device)
                tokens = model.generate(**inputs, max_new_tokens=length, do_sample=False, use_cache=True)
                texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
                accuracy = sum(map(math_answer, texts, tasks)) / len(tasks)
                report(state.global_step, accuracy, time.perf_counter() - started)
            else:
                report(state.global_step, None, 0)

    settings = trl.GRPOConfig(
        f"{folder}/trl",
        model_init_kwargs={"dtype": config.model.dtype},
        bf16=config.model.dtype == "bfloat16",
        use_cpu=plan.backend.device.type == "cpu",
        gradient_checkpointing=False,
        learning_rate=config.optim.lr,
        lr_scheduler_type="constant",
        num_generations=replies,
        max_completion_length=length,
        per_device_train_batch_size=replies,
        gradient_accumulation_steps=prompts,
        shuffle_dataset=False,
        max_steps=MOST_STEPS,
        seed=seed,
        save_strategy="no",
        report_to="none",
    )
    tasks = plan.sources.source.take(prompts * MOST_STEPS)
    rows = datasets.Dataset.from_list([{"prompt": chat(task), "answer": task.answer} for task in tasks])
    adapter = peft.LoraConfig(r=config.tuner.rank, lora_alpha=config.tuner.alpha, target_modules="all-linear")
    trl.GRPOTrainer(MODEL, reward, settings, rows, callbacks=[Scoring()], peft_config=adapter).train()


def time_to_goal(name, seed, most_seconds=math.inf):
    """Returns the seconds taken, and whether the goal was reached in them."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, f"--only={name}", f"--seeds={seed}", f"--be-in={folder}"]
        environment = os.environ | (KEEP_FREED_MEMORY if name == "trl" else {})
        started, seconds = time.perf_counter(), 0
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as trainer:
            for line in (line for line in trainer.stdout if line.startswith("scored ")):
                step, accuracy, scoring = json.loads(line.removeprefix("scored "))
                started += scoring
                seconds, reached = time.perf_counter() - started, (accuracy or 0) >= GOAL
                if accuracy is not None:
                    print(f"  {name:5} {accuracy:.3f} at step {step}, after {seconds:.0f} s", flush=True)
                if reached or seconds > most_seconds:
                    trainer.kill()
                    return seconds, reached
        if trainer.returncode:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return seconds, False


def compare(seed, patience):
    ours, reached = time_to_goal("etude", seed)
    if not reached:
        print(f"  Etude did not get there in {MOST_STEPS} steps", flush=True)
        return
    theirs, reached = time_to_goal("trl", seed, patience * ours)
    if not reached:
        print(f"  trl   had not got there after {theirs:.0f} s")
    print(f"  Etude gets there {'' if reached else 'more than '}{theirs / ours:.1f} times as fast", flush=True)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--patience", type=float, default=6, help="TRL is stopped after this many times Etude's time")
parser.add_argument("--only", choices=["etude", "trl"])
parser.add_argument("--be-in", help=argparse.SUPPRESS)
asked = parser.parse_args()
if asked.be_in:
    {"etude": be_etude, "trl": be_trl}[asked.only](asked.seeds[0], asked.be_in)
for seed in () if asked.be_in else asked.seeds:
    print(f"seed {seed}", flush=True)
    if asked.only:
        time_to_goal(asked.only, seed)
    else:
        compare(seed, asked.patience)
