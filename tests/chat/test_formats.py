"""Each family's own way of thinking, calling tools and ending a turn, under its real chat template."""

import pytest
import worlds
from byte_tokenizer import build_tokenizer
from chat_families import ADD, FOLDER, NAMES, ONE_OF_EACH, call, renderer_for, tokenizer_for

from etude.chat.conversation import Conversation
from etude.chat.prompts import PromptRenderer
from etude.chat.report import round_trip
from etude.chat.tool_calls import ToolCall, find_calls, with_types
from etude.chat.transcripts import REPLIES, ReplySettings, Transcriber
from etude.config.data import DataConfig
from etude.config.rollout import RolloutConfig
from etude.engines.interface import Completion, SamplingParams
from etude.envs.session import EnvSetup
from etude.envs.tools import Tool
from etude.errors import UnusableRow
from etude.rewards import math_answer
from etude.rewards.text import Format, exact
from etude.rollout.multi_turn import MultiTurnRollout
from etude.rollout.single_turn import Rollout
from etude.types import Task, Trajectory

TYPED = call(label="12", first=12, rest=[1.5, 2], exact=True)
REPLY_KINDS = {
    "answer": {"content": "The answer."},
    "thought": {"content": "The answer.", "reasoning_content": "A thought."},
    "call": {"content": "", "tool_calls": [TYPED]},
    "thought and call": {"content": "", "reasoning_content": "A thought.", "tool_calls": [TYPED]},
    "awkward text": {"content": "", "tool_calls": [call(label='it\'s "x"\nand <y>, z=f(1)')]},
    "two calls": {"content": "", "tool_calls": [TYPED, call(label="b")]},
}
# Maps a kind of reply to the families whose templates cannot hold it, and to the cause that is given.
REFUSED = {
    "awkward text": (("lfm2_2_5",), "cannot be read back"),
    "two calls": (("llama3_1", "llama3_2", "gptoss"), "writes only one"),
}
TRACE = [
    {"role": "user", "content": "Add them."},
    {"role": "assistant", "content": "", "tool_calls": [call(label="one", first=1)]},
    {"role": "tool", "name": "add", "content": "RESULT 1"},
    {"role": "assistant", "content": "", "tool_calls": [call(label="two", first=2)]},
    {"role": "tool", "name": "add", "content": "RESULT 2"},
    {"role": "assistant", "content": "It is 3."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Welcome."},
]
EVERY = [pytest.param(name, marks=[] if name in ONE_OF_EACH else pytest.mark.thorough) for name in NAMES]


def thinking(name, tools=()):
    switch = renderer_for(name).template.thinking_switch
    return renderer_for(name, tools, chat_template_kwargs={switch: True} if switch else {})


def sft_paths(renderer, messages):
    task = Task(messages[:-1], extra={REPLIES: [{"turns": messages[-1:]}]})
    transcriber = Transcriber(renderer, DataConfig(), ReplySettings("reply", earlier_turns=True))
    return transcriber.group(task).episodes[0].trajectories


def turns_in(paths, stops):
    """Returns the context and the tokens of each learned turn."""
    turns = []
    for path in paths:
        starts = [at for at in path.actions if at - 1 not in path.actions]
        ends = [at + 1 for at in path.actions if at + 1 not in path.actions]
        turns += [(path.tokens[:start], path.tokens[start:end]) for start, end in zip(starts, ends, strict=True)]
    assert all([token in stops for token in tokens].index(True) == len(tokens) - 1 for _, tokens in turns)
    return turns


def learned(name, reply, tools=(ADD,)):
    (path,) = sft_paths(renderer_for(name, tools), [TRACE[0], {"role": "assistant", **reply}])
    return tokenizer_for(name).decode([path.tokens[at] for at in path.actions])


def episode_of(renderer, text, stop="eos"):
    tokenizer = renderer.template.tokenizer
    tokens = tuple(tokenizer.encode(text, add_special_tokens=False))
    sample = Completion(0, 0, tokens, (0.0,) * len(tokens), 0.0, stop)
    return Rollout(None, renderer, tokenizer).episode(renderer.render(Task("Q?")), sample, SamplingParams(999), 0)


@pytest.mark.parametrize("name", EVERY)
def test_a_rendered_message_is_parsed_back_or_refused_with_the_cause(name):
    renderer = thinking(name, [ADD])
    for kind, fields in REPLY_KINDS.items():
        message, (families, cause) = {"role": "assistant", **fields}, REFUSED.get(kind, ((), ""))
        try:
            parsed = round_trip(renderer, Task("Q?"), message)[1]
        except UnusableRow as refusal:
            assert name.startswith(families) and cause in str(refusal), kind
        else:
            assert parsed | {"content": parsed["content"].strip()} == message, kind


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("name", EVERY)
def test_sft_learns_just_what_a_rollout_would_have_had_to_sample(name, thinks):
    """Each learned turn is fed to a conversation as if sampled, which must lead to the next turn's context."""
    renderer, tokenizer = thinking(name, [ADD]), tokenizer_for(name)
    trace = [one | {"reasoning_content": "Hm."} if thinks and one["role"] == "assistant" else one for one in TRACE]
    turns = turns_in(sft_paths(renderer, trace), renderer.stop_tokens)
    task = Task(trace[:1])
    conversation = Conversation(renderer, task, renderer.render(task))
    for (context, tokens), wanted, following in zip(turns, trace[1::2], [*trace[2::2], None], strict=True):
        assert tokenizer.decode(conversation.prompt.tokens) == tokenizer.decode(context)
        reply = renderer.parser.reply_of(context, tokens[:-1], conversation.prompt.prefill)
        parsed = renderer.parser.message_of(reply, [ADD])
        assert parsed | {"content": parsed["content"].strip()} == wanted
        if following:
            conversation.add_reply(Trajectory(context + tokens, (), ()), reply, tokenizer.decode(tokens[-1:]))
            conversation.add_messages([following])
            conversation.prepare_turn()
            assert following["content"] in conversation.prompt.text


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "glm4_7", "gptoss", "gemma4", "lfm2_2_5"])
def test_each_learned_turn_follows_the_prompt_that_transformers_renders(name):
    renderer, tokenizer = renderer_for(name, [ADD]), tokenizer_for(name)
    for (context, _), place in zip(
        turns_in(sft_paths(renderer, TRACE), renderer.stop_tokens), (1, 3, 5, 7), strict=True
    ):
        text = tokenizer.apply_chat_template(TRACE[:place], tools=[ADD], add_generation_prompt=True, tokenize=False)
        shown = tokenizer.decode(context)  # the date is left out, since Etude fixes it
        assert shown[shown.index("Add them.") :] == text[text.index("Add them.") :]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"label": "a"}</s>'),
        ("glm4_7", "</think><tool_call>add<arg_key>label</arg_key><arg_value>a</arg_value></tool_call><|observation|>"),
        ("gptoss", ' to=functions.add<|channel|>commentary json<|message|>{"label": "a"}<|call|>'),
        ("gemma4", '<|tool_call>call:add{label:<|"|>a<|"|>}<tool_call|><|tool_response>'),
        ("lfm2", '<|tool_call_start|>[add(label="a")]<|tool_call_end|><|im_end|>'),
        ("deepseek_r1_distill", '\n</think>\n\n<tool_call>add(label="a")</tool_call><｜end▁of▁sentence｜>'),
        ("smollm2", '<tool_call>add(label="a")</tool_call><|im_end|>'),
    ],
)
def test_a_call_is_learned_in_the_models_own_form_with_one_end_token(name, wanted):
    assert learned(name, {"content": "", "tool_calls": [call(label="a")]}) == wanted


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("glm4moe", "\n<think>Hm.</think>\n8<|user|>"),
        ("qwen2_5", "<think>\nHm.\n</think>\n\n8<|im_end|>"),
        ("deepseek_r1_distill", "Hm.\n</think>\n\n8<｜end▁of▁sentence｜>"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>8<turn|>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>8<|return|>"),
    ],
)
def test_reasoning_is_learned_whether_or_not_the_template_renders_it(name, wanted):
    assert learned(name, {"content": "8", "reasoning_content": "Hm."}, ()) == wanted
    if name in ("gemma4", "gptoss"):
        assert learned(name, {"content": "<think>Hm.</think>8"}, ()) == wanted


def test_a_thought_in_the_content_is_learned_as_it_was_typed():
    assert learned("qwen3", {"content": "<think>Hm.</think>8"}, ()) == "<think>Hm.</think>8<|im_end|>"


def test_pythons_names_for_types_are_understood():
    schemas = {"a": {"type": "List[str]"}, "b": {"type": "str, optional"}, "c": {"type": ["string", "null"]}}
    assert with_types(dict.fromkeys(schemas, '["x"]'), schemas) == {"a": ["x"], "b": '["x"]', "c": '["x"]'}


def test_reasoning_is_refused_where_the_prompt_has_closed_the_thought():
    with pytest.raises(UnusableRow, match="enable_thinking: true"):
        learned("qwen3_5_nothink", {"content": "8", "reasoning_content": "Hm."})


@pytest.mark.parametrize(
    ("name", "opening", "closing", "end"),
    [
        ("qwen3", "<think>", "</think>", "<|im_end|>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]", "</s>"),
        ("gemma4", "<|channel>thought\n", "<channel|>", "<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|return|>",
        ),
    ],
)
def test_rewards_see_the_thought_and_the_answer_apart(name, opening, closing, end):
    renderer, task = renderer_for(name), Task("Q?", "8")
    reply = episode_of(renderer, f"{opening}An insect has 6{closing}8{end}").reply
    assert reply == ("[THINK]An insect has 6[/THINK]8" if "THINK" in opening else "<think>An insect has 6</think>8")
    assert math_answer(reply, task) == exact(reply, task) == Format(["think"], text_after=True)(reply) == 1
    assert math_answer(episode_of(renderer, f"{opening}Maybe it is 8", "length").reply, task) == 0


def test_a_marker_that_the_model_only_spells_does_not_end_its_thought():
    renderer, tokenizer = renderer_for("gemma4"), tokenizer_for("gemma4")
    pieces = ("<|channel>thought\nso ", "<chan", "nel|> 8")
    tokens = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    assert renderer.parser.text_of(tokens) == "<think>so <channel|> 8"


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("glm4_7", "</think><tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value></tool_call><|observation|>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a":2}</s>'),
        ("gptoss", '<|channel|>commentary to=functions.add json<|message|>{"a":2}<|call|>'),
        ("gemma4", "<|tool_call>call:add{a:2}<tool_call|><|tool_response>"),
        ("lfm2_2_5", "<|tool_call_start|>[add(a=2)]<|tool_call_end|><|im_end|>"),
    ],
)
@pytest.mark.sampled(every=2)
def test_a_call_in_the_models_own_form_is_run_and_its_tokens_are_kept(name, written):
    tokenizer, prompts = tokenizer_for(name), []
    turns = [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in (written, "Done.</s>")]

    class Scripted:
        submit = staticmethod(lambda request: prompts.append(request.prompt) or 0)
        release = staticmethod(lambda handle, sample: None)

        def step(self):
            tokens = turns[len(prompts) - 1]
            return [Completion(0, 0, tokens, (0.0,) * len(tokens), 0.0, "eos")]

    renderer = renderer_for(name, [Tool(worlds.add).schema])
    assert turns[0][-1] in renderer.stop_tokens
    rollout = MultiTurnRollout(Scripted(), renderer, tokenizer, EnvSetup(RolloutConfig(tools=worlds.add)), 99_999)
    (episode,) = rollout.roll_out([Task("Q?")], [(0,)], SamplingParams(999), 0)[0].episodes
    assert episode.messages[2] == {"role": "tool", "name": "add", "content": "3"}
    assert "To use a tool" not in tokenizer.decode(prompts[0])
    if name != "glm4_7":  # whose template rewrites the empty thought
        assert prompts[1][: len(prompts[0]) + len(turns[0])] == prompts[0] + turns[0]


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("<tool_call>get-time(from='a', on=[true, null])</tool_call>", ("get-time", {"from": "a", "on": [True, None]})),
        ('<tool_call>math.add(a="x=f(1)")</tool_call>', ("math.add", {"a": "x=f(1)"})),
        ('<|tool_call>call:f{a:{b c:<|"|>x:{y,<|"|>}}<tool_call|>', ("f", {"a": {"b c": "x:{y,"}})),
        (r'<tool_call>f(a="\ud83d\ude00", b=["\ud83d!"])</tool_call>', ("f", {"a": "😀", "b": ["\ufffd!"]})),
        ('[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "123456789"}]', ("f", {})),
    ],
)
def test_awkward_names_and_values(written, wanted):
    assert find_calls(written, []) == [ToolCall(*wanted)]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen2_5", r'<tool_call>{"name": "add", "arguments": {"label": "\ud83d"}}</tool_call>'),
        ("qwen3_coder", r'<tool_call><function=add><parameter=rest>["\ud83d"]</parameter></function></tool_call>'),
    ],
)
def test_a_call_that_spells_half_a_character_does_not_stop_the_episode(name, written):
    renderer, task = renderer_for(name, [ADD]), Task("Q?")
    conversation = Conversation(renderer, task, renderer.render(task))
    conversation.add_reply(Trajectory(conversation.prompt.tokens, (), ()), written, "<|im_end|>")
    conversation.add_messages([TRACE[2]])
    conversation.prepare_turn()
    assert TRACE[2]["content"] in conversation.prompt.text


def test_a_schema_with_values_of_the_wrong_kind_still_reads_a_call():
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": {"enum": 5}, "b": {"anyOf": 5}}}}}
    (made,) = renderer_for("qwen2_5").parser.message_of('f(a="1", b="2")', [tool])["tool_calls"]
    assert made["function"]["arguments"] == {"a": 1, "b": 2}


def test_a_models_own_schema_reads_a_form_that_etude_does_not_know():
    template = (FOLDER / "qwen2_5.jinja").read_text().replace("tool_call>", "invoke>")
    tokenizer = build_tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    assert not PromptRenderer(tokenizer, DataConfig(), tools=[ADD]).tool_format.writes_calls

    calls = {"open": "<invoke>", "close": "</invoke>", "repeats": True, "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "reasoning_content": {"open": "(hm)", "close": "(/hm)", "content": "text"},
            "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    renderer = PromptRenderer(tokenizer, DataConfig(), tools=[ADD])
    message = {"role": "assistant", "content": "", "tool_calls": [TYPED]}
    text, parsed = round_trip(renderer, Task("Q?"), message)
    assert text.startswith("<invoke>") and parsed == message
    assert episode_of(renderer, "(hm)6(/hm)8<|im_end|>").reply == "<think>6</think>8"
