"""Any two choices together either train and resume exactly, or are refused when the config is read."""

import random
from itertools import combinations, product

import generators
import pytest
from tiny_runs import ROWS, cut_back, record, write_rows
from tiny_vision import noise

import etude
from etude.config.algorithm import AlgorithmConfig
from etude.config.loading import load_config, replace
from etude.config.schema import kinds_of, sections_in
from etude.config.tuner import TunerConfig


def kinds(section):
    return [kind for variant in sections_in(section) for kind in kinds_of(variant)]


SMALL = {"lora_ga": {"rank": 2}, "vera": {"rank": 4}, "fourierft": {"n_frequency": 20}, "lisa": {"activated_layers": 1}}
NEEDED = {"distill": {"teacher": "any/model", "reward_coef": 1}}
CHOICES = {
    "algorithm": {kind: {"algorithm": {"kind": kind} | NEEDED.get(kind, {})} for kind in kinds(AlgorithmConfig)},
    "tuner": {kind: {"tuner": {"kind": kind} | SMALL.get(kind, {})} for kind in kinds(TunerConfig) if kind != "peft"},
    "input": {"text": {}, "pictures": {}},
    "source": {
        "rows": {},
        "chosen rows": {"data.selection": "informative"},
        "curriculum": {"data.generator": {"kind": "arithmetic", "window": 1}},
        "generator": {"data.generator": f"{generators.__file__}:Remixing"},
        "proposer": {"data.generator": {"kind": "proposer", "max_new_tokens": 4, "prompts": 1}},
        "environment": {"rollout.env": "guessing", "rollout.max_turns": 2},
    },
    "schedule": {
        "constant": {},
        "steered": {"optim.lr": None},
        "linear": {"optim.schedule": "linear"},
        "cosine": {"optim.schedule": {"kind": "cosine", "warmup_steps": 1, "warmup_lr_init": 1e-3}},
        "plateau": {"optim.schedule": {"kind": "plateau", "patience": 0, "threshold": 10}, "run.eval_every": 1},
    },
    "processes": {"one": {}, "two": {"run.processes": 2}, "sharded": {"run.processes": 2, "run.shard": True}},
}
CANDIDATES = 40


def settings(case):
    return {key: value for factor, choice in case for key, value in CHOICES[factor][choice].items()}


def is_refused(case):
    try:
        replace(load_config({"model": {"path": "any/model"}}, needs_tasks=False), settings(case))
    except etude.UserError:
        return True
    return False


def all_pairs():
    factors = [[(factor, choice) for choice in choices] for factor, choices in CHOICES.items()]
    return [pair for one, other in combinations(factors, 2) for pair in product(one, other)]


def sweep():
    """A refused case tries nothing else, so every pair that may go together gets a case that trains."""
    rng, possible = random.Random(0), [pair for pair in all_pairs() if not is_refused(pair)]
    cases, untried = [], set(possible)
    for pair in possible:
        while pair in untried:
            drawn = ({factor: rng.choice(list(own)) for factor, own in CHOICES.items()} for _ in range(CANDIDATES))
            candidates = [tuple((case | dict(pair)).items()) for case in drawn]
            candidates.sort(key=lambda case: -len(untried.intersection(combinations(case, 2))))
            if best := next((case for case in candidates if not is_refused(case)), None):
                cases.append(best)
                untried -= set(combinations(best, 2))
    return cases


def test_only_pairs_that_cannot_work_are_refused():
    refused = {(one, other) for (_, one), (_, other) in filter(is_refused, all_pairs())}
    offline = ("sft", "dpo", "simpo", "orpo", "kto", "reward_model")
    assert refused == {*product(offline, CHOICES["source"].keys() - {"rows"}), ("lora_ga", "sharded")}


@pytest.mark.parametrize("case", sweep(), ids=lambda case: ", ".join(choice for _, choice in case))
@pytest.mark.sampled(every=23)
def test_it_trains_and_resumes_exactly(case, pair, runs, model_of):
    rows = [
        row | {"chosen": str(111 * (index + 1)), "rejected": "abcdef"[index % 4 :]} for index, row in enumerate(ROWS)
    ]
    if ("input", "pictures") in case:
        runs.base["model"]["path"] = model_of("idefics3")
        for index, row in enumerate(rows):
            noise(index, (24, 24)).save(runs.folder / f"{index}.png")
            row["images"] = [f"{index}.png"]
    write_rows(runs.folder / "train.jsonl", rows[:6])
    write_rows(runs.folder / "val.jsonl", rows[6:])
    teacher = {"algorithm.teacher": runs.base["model"]["path"]} if ("algorithm", "distill") in case else {}
    config = runs.config(settings(case) | teacher | {"run.save_every": 1, "run.keep_last": 3})
    train = pair if config.run.processes > 1 else lambda config: etude.train(config).dir
    unbroken = train(config)
    assert record(unbroken, 1)["state"]["weights.safetensors"] != record(unbroken)["state"]["weights.safetensors"]
    assert record(train(load_config(cut_back(unbroken, 1)))) == record(unbroken)
