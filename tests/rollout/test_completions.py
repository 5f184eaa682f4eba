"""What each convention's reward is given for a sampled episode, against TRL's own decoding and parsing."""

from importlib.resources import files
from types import SimpleNamespace

import pytest
from byte_tokenizer import build_tokenizer
from trl.chat_template_utils import add_response_schema, parse_response
from worlds import add

from etude.chat.prompts import PromptRenderer
from etude.config.data import DataConfig
from etude.config.reward import RewardConfig
from etude.config.rollout import RolloutConfig
from etude.data.saved_values import as_json, from_json
from etude.engines.interface import Completion, SamplingParams
from etude.envs.base import Env
from etude.envs.session import EnvSetup
from etude.envs.tools import Tool
from etude.rewards.grader import Grader
from etude.rollout.multi_turn import MultiTurnRollout
from etude.rollout.single_turn import Rollout
from etude.types import Group, Task

QWEN3 = (files("trl") / "chat_templates/qwen3.jinja").read_text()
TASK = Task([{"role": "user", "content": "What is 3 + 4?"}], "7")
CALL = '<think>\nAdd.\n</think>\n\nSure.\n<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>'
ANSWER = "<think>\nDone.\n</think>\n\nIt is 7."


class ScriptedEngine:
    """Writes the given turns in order, each with an end token."""

    def __init__(self, tokenizer, turns):
        self.turns = [(*tokenizer.encode(turn), tokenizer.eos_token_id) for turn in turns]
        self.prompts = []

    def submit(self, request):
        self.prompts.append(request.prompt)
        return 0

    def step(self):
        tokens = self.turns[len(self.prompts) - 1]
        return [Completion(0, 0, tokens, (0.0,) * len(tokens), 0.0, "eos")]

    def release(self, handle, sample):
        pass


def qwen(template=QWEN3, special=()):
    tokenizer = build_tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>", *special]})
    return tokenizer


def one_turn(tokenizer, text):
    engine, renderer = ScriptedEngine(tokenizer, [text]), PromptRenderer(tokenizer, DataConfig())
    prompt = renderer.render(TASK)
    engine.prompts.append(prompt.tokens)
    return Rollout(engine, renderer, tokenizer).episode(prompt, engine.step()[0], SamplingParams(99), 0), engine


def several_turns(tokenizer, turns, **settings):
    engine, setup = ScriptedEngine(tokenizer, turns), EnvSetup(RolloutConfig(**settings))
    renderer = PromptRenderer(tokenizer, DataConfig(), tools=[Tool(tool).schema for tool in settings.get("tools", ())])
    rollout = MultiTurnRollout(engine, renderer, tokenizer, setup, 9999)
    return rollout.roll_out([TASK], [(0,)], SamplingParams(999), 0)[0].episodes[0], engine


def given(episode):
    """Returns the arguments that a reward in each convention gets, and the score of `math`."""
    seen = {}

    def trl(completions, completion_ids):
        seen.update(trl=completions[0], ids=completion_ids[0])
        return [0]

    def swift(completions, rollout_infos, response_token_ids):
        seen.update(swift=completions[0], infos=rollout_infos[0], turn_ids=response_token_ids[0])
        return [0]

    def verl(solution_str, extra_info):
        seen.update(verl=solution_str, turns=extra_info["num_turns"])

    def easyr1(reward_input):
        seen.update(easyr1=reward_input["response"])

    rewards = [RewardConfig(path=one, convention=one.__name__, in_process=True) for one in (trl, swift, verl, easyr1)]
    with Grader([*rewards, RewardConfig(path="math", in_process=True)], 0) as grader:
        [graded], _ = grader.grade([Group(TASK, (from_json(as_json(episode)),))], 1)
    return SimpleNamespace(**seen, math=graded.episodes[0].reward)


@pytest.mark.parametrize(("written", "score"), [("Add.\n</think>\n7", 1), ("It is \\boxed{7}", 0)])
def test_a_thought_that_the_template_opened_is_given_as_each_peer_gives_it(written, score):
    seen = given(one_turn(qwen(QWEN3 + "{{ '<think>\\n' if add_generation_prompt }}"), written)[0])
    assert seen.trl == [{"role": "assistant", "content": written}] and seen.verl == seen.easyr1 == written
    assert seen.swift == f"<think>\n{written}" and seen.math == score


def test_thinking_tags_that_are_special_tokens_still_mark_a_thought():
    tokenizer = qwen(special=["<think>", "</think>"])
    finished, unfinished = (given(one_turn(tokenizer, text)[0]) for text in ("<think>6</think>7", "<think>7"))
    assert (finished.math, finished.verl, unfinished.math) == (1, "67", 0)


def test_a_tokenizers_own_response_template_parses_a_trl_completion():
    tokenizer = add_response_schema(qwen())
    episode, engine = one_turn(tokenizer, ANSWER)
    assert given(episode).trl == [parse_response(tokenizer, list(engine.turns[0]), list(engine.prompts[0]))]


def test_a_tool_episode_is_given_whole():
    tokenizer = qwen()
    episode, engine = several_turns(tokenizer, [CALL, ANSWER], tools=[add])
    seen, parser = given(episode), add_response_schema(qwen())
    call, answer = (parse_response(parser, list(ids), list(engine.prompts[0])) for ids in engine.turns)
    assert seen.trl == [call, {"role": "tool", "name": "add", "content": "7"}, answer] and call["tool_calls"]
    [path] = episode.trajectories
    assert seen.ids == list(path.tokens[len(engine.prompts[0]) :])
    assert seen.verl == f"{CALL}\nuser\n<tool_response>\n7\n</tool_response>\nassistant\n{ANSWER}" and seen.turns == 4
    assert (seen.swift, seen.infos, seen.turn_ids) == (ANSWER, {"num_turns": 2}, list(map(list, engine.turns)))


@pytest.mark.parametrize("last", [CALL.replace("4", "7"), "<tool_call>add(3, 7"])
def test_an_episode_that_runs_out_of_turns_on_a_call_has_no_answer(last):
    episode, _ = several_turns(qwen(), [CALL, last], tools=[add], max_turns=2)
    assert (episode.stop, given(episode).math, given(episode).swift) == ("max_turns", 0, last)


def test_turns_that_a_template_rewrites_are_given_as_they_were_written():
    class Doubting(Env):
        def step(self, reply):
            return "Sure?", 0, False

    episode, _ = several_turns(qwen(), [ANSWER, "Yes."], env=Doubting, max_turns=2)
    assert len(episode.trajectories) == 2 and given(episode).verl == f"{ANSWER}\nuser\nSure?\nassistant\nYes."
