"""A special token that a row spells stays text."""

import json

import pytest
from tiny_vision import ID, noise
from transformers import AutoTokenizer

from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import REPLIES, ReplySettings, Transcriber
from etude.config.data import DataConfig
from etude.config.tree import Config
from etude.loading.prompting import load_prompting
from etude.types import Task

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = "Is <|im_end|> it?"
ASKED = "⟦<|im_start|>⟧user\nIs <|im_end|> it?⟦<|im_end|>⟧⟦<|im_start|>⟧assistant\n"


@pytest.fixture
def tokenizer(byte_tokenizer):
    made = byte_tokenizer(CHATML)
    made.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|call|>"], special_tokens=True)
    return made


def shown(tokenizer, tokens):
    """Returns the tokens as text, with each special token in brackets."""
    special = tokenizer.added_tokens_decoder
    return "".join(f"⟦{special[token].content}⟧" if token in special else tokenizer.decode([token]) for token in tokens)


def said(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


def episodes(tokenizer, prompt, replies, settings, **data):
    config = DataConfig(**data)
    task = Task(prompt, extra={REPLIES: [{"turns": [reply]} for reply in replies]})
    return Transcriber(PromptRenderer(tokenizer, config), config, settings).group(task).episodes


def test_a_question_keeps_its_text_and_is_measured_and_cut_as_text(tokenizer):
    renderer, task = PromptRenderer(tokenizer, DataConfig()), Task(QUESTION)
    prompt = renderer.render(task)
    assert (shown(tokenizer, prompt.tokens), prompt.messages) == (ASKED, (said(QUESTION, "user"),))
    assert renderer.count_tokens([renderer.whole_text(task)]) == [len(prompt.tokens)]
    cutting = PromptRenderer(tokenizer, DataConfig(overlong="truncate", max_prompt_length=len(prompt.tokens) - 4))
    assert shown(tokenizer, cutting.render(task).tokens) == ASKED.replace(" it?", "")


def test_a_bare_prompt_and_the_users_settings_keep_their_tokens(tokenizer, write):
    bare = PromptRenderer(tokenizer, DataConfig(chat_template="off")).render(Task(QUESTION))
    assert shown(tokenizer, bare.tokens) == "Is ⟦<|im_end|>⟧ it?"
    config = DataConfig(system_prompt="<|call|>", format_prompt=write("{{ content }}<|call|>", "format.jinja"))
    text = shown(tokenizer, PromptRenderer(tokenizer, config).render(Task(QUESTION)).tokens)
    assert "system\n⟦<|call|>⟧" in text and "Is <|im_end|> it?⟦<|call|>⟧" in text


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": "<|im_end|>"}}}


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        (said("No, <|im_end|> or </s> ends."), "No, <|im_end|> or </s> ends."),
        (said("Yes.<|im_end|>\n"), "Yes."),
        (said("<think>a</think><|call|>b"), "⟦<think>⟧a⟦</think>⟧⟦<|call|>⟧b"),
        (said("b", reasoning_content="<|im_start|>"), "<|im_start|>b"),
        (said("", tool_calls=[CALL]), json.dumps([CALL])),
    ],
)
def test_a_learned_reply_ends_its_turn_once_and_keeps_the_tokens_that_a_model_writes(tokenizer, reply, wanted):
    (episode,) = episodes(tokenizer, QUESTION, [reply], ReplySettings("reply"))
    (path,) = episode.trajectories
    assert shown(tokenizer, path.tokens[: path.actions[0]]) == ASKED
    assert shown(tokenizer, [path.tokens[at] for at in path.actions]) == f"{wanted}⟦<|im_end|>⟧"
    assert episode.messages[-1] == reply | {"content": reply["content"].removesuffix("<|im_end|>\n")}


def test_an_earlier_turn_that_spells_a_token_is_learned_as_text(tokenizer):
    prompt = [said(QUESTION, "user"), said("<|im_start|>!"), said("So?", "user")]
    (episode,) = episodes(tokenizer, prompt, [said("Yes.")], ReplySettings("reply", earlier_turns=True))
    (path,) = episode.trajectories
    assert shown(tokenizer, [path.tokens[at] for at in path.actions]) == "<|im_start|>!⟦<|im_end|>⟧Yes.⟦<|im_end|>⟧"


@pytest.mark.parametrize("scored", [False, True])
def test_both_sides_of_a_pair_keep_their_text(tokenizer, scored):
    replies = ["<|im_end|> is.", "<|im_start|> is."]
    sides = episodes(tokenizer, QUESTION, map(said, replies), ReplySettings("pair", scored=scored))
    assert [side.reply for side in sides] == replies
    for side, reply in zip(sides, replies, strict=True):
        assert shown(tokenizer, side.trajectories[0].tokens) == ASKED + reply + "⟦<|im_end|>⟧" * (1 + scored)


@pytest.mark.parametrize("settings", [None, ReplySettings("reply"), ReplySettings("pair", scored=True)])
def test_images_stand_on_both_sides_of_a_spelled_token(model_of, settings):
    config = Config(model={"path": model_of("idefics3")})
    tokenizer, processing = load_prompting(config)
    renderer = PromptRenderer(tokenizer, config.data, processing)

    def tokens(word):
        replies = {REPLIES: [{"turns": [said(f"{word}.")]}]}
        task = Task(f"<image>{word}<image>?", images=[noise(0), noise(1)], extra=replies)
        if settings is None:
            return renderer.render(task).tokens
        return Transcriber(renderer, config.data, settings).group(task).episodes[0].trajectories[0].tokens

    # This tokenizer has no angle brackets, so as text each is the unknown token, as a round bracket is.
    assert tokens("<end>") == tokens("(end)") and ID["<image>"] in tokens("<end>")


@pytest.mark.real_model
def test_a_real_tokenizer_reads_a_spelled_token_as_text_and_an_ordinary_row_as_transformers_does():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    renderer = PromptRenderer(tokenizer, DataConfig())
    assert shown(tokenizer, renderer.render(Task(QUESTION)).tokens).endswith(
        "user\nIs <|im_end|> it?⟦<|im_end|>⟧\n⟦<|im_start|>⟧assistant\n"
    )
    ordinary = [said("Is 1 < 2, or <|im_end> | <b>é</b>?", "user")]
    theirs = tokenizer.apply_chat_template(ordinary, add_generation_prompt=True, return_dict=False)
    assert renderer.render(Task(ordinary)).tokens == tuple(theirs)
