import pytest
from transformers import AutoTokenizer

from etude.chat.prompts import PromptRenderer
from etude.config.data import DataConfig
from etude.errors import UserError
from etude.types import Task

BOS = 0
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def render(byte_tokenizer):
    def render(prompt, tokenizer=None, **settings):
        return PromptRenderer(tokenizer or byte_tokenizer(), DataConfig(**settings)).render(Task(prompt, id="t:1"))

    return render


def test_a_template_that_writes_the_date_gives_the_same_prompt_every_day(render, byte_tokenizer):
    assert render("?", byte_tokenizer("{{ strftime_now('%d %b %Y') }}" + CONTENTS)).text == "01 Jan 2025?"


def test_a_string_gets_the_chat_template(render, byte_tokenizer):
    prompt = render("2+2?")
    assert prompt.text == byte_tokenizer().decode(list(prompt.tokens)) == "[user]2+2?</s>[assistant]"
    assert (prompt.messages, prompt.prefill) == (tuple(chat(("user", "2+2?"))), "")


def test_off_leaves_strings_bare_and_still_renders_messages(render):
    assert render("2+2=", chat_template="off").text == "2+2="
    assert render(chat(("user", "hi")), chat_template="off").text == "[user]hi</s>[assistant]"


def test_a_model_without_a_template(render, byte_tokenizer):
    base = byte_tokenizer(chat_template=None)
    assert render("2+2=", base, system_prompt="Add.").text == "Add.\n\n2+2="
    with pytest.raises(UserError, match=r"t:1: .*no chat template"):
        render(chat(("user", "a"), ("assistant", "b"), ("user", "c")), base)
    with pytest.raises(UserError, match=r"data\.chat_template is on"):
        render("a", base, chat_template="on")


def test_a_template_file_and_its_variables(render, write):
    template = write(CONTENTS + "{{ mood }}", "chat.jinja")
    assert render("a", chat_template=template, chat_template_kwargs={"mood": "!"}).text == "a!"


def test_a_template_that_refuses_names_the_task(render, byte_tokenizer):
    with pytest.raises(UserError, match="t:1: the chat template failed: No system role"):
        render("a", byte_tokenizer("{{ raise_exception('No system role') }}"))


def test_a_rows_own_system_message_wins(render):
    assert render("a", system_prompt="Be brief.").text.startswith("[system]Be brief.</s>[user]a")
    assert "brief" not in render(chat(("system", "Own."), ("user", "a")), system_prompt="Be brief.").text


@pytest.mark.parametrize("setting", ["auto", "off"])
@pytest.mark.parametrize("text", ["a", "<s>a"])
@pytest.mark.parametrize(
    ("template", "adds_bos"),
    [("{{ bos_token }}" + CONTENTS, True), ("{{ bos_token }}" + CONTENTS, False), (CONTENTS, True), (None, True)],
)
def test_bos_stands_exactly_once(render, byte_tokenizer, template, adds_bos, text, setting):
    tokens = render(text, byte_tokenizer(template, adds_bos), chat_template=setting).tokens
    as_text = text if template and setting == "auto" else "a"
    assert (tokens[0], tokens.count(BOS), len(tokens)) == (BOS, 1, 1 + len(as_text))


def test_a_bos_that_the_model_never_sees_is_not_added(render):
    assert BOS not in render("a").tokens + render("a", chat_template="off").tokens


def test_an_empty_prompt_still_has_a_token(render):
    assert render("", chat_template="off").tokens == (BOS,)


def test_format_prompt_rewrites_the_last_user_message_and_never_runs_row_text(render, write):
    messages = chat(("user", "a"), ("assistant", "b"), ("user", "{{ 7 * 7 }} <&>"))
    prompt = render(messages, format_prompt=write("Q: {{ content }} Use \\boxed{}.\n", "f.jinja"))
    assert [message["content"] for message in prompt.messages] == ["a", "b", "Q: {{ 7 * 7 }} <&> Use \\boxed{}."]
    assert messages[2]["content"] == "{{ 7 * 7 }} <&>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ question }}", "uses question, and the row has no such column"),
        ("Solve {content}", "every prompt the same"),
        ("{{ content }}\n\\boxed{{}}", "line 2"),
        ("{{ content.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_faulty_format_prompt_is_explained(render, write, source, message):
    with pytest.raises(UserError, match=message):
        render("a", format_prompt=write(source, "f.jinja"))


def test_a_missing_format_prompt_is_an_error(render, tmp_path):
    with pytest.raises(UserError, match=r"data\.format_prompt.*does not exist"):
        render("a", format_prompt=tmp_path / "absent.jinja")


@pytest.mark.parametrize(("cue", "prefill"), [("<think>\n", "<think>\n"), ("<think>\n\n</think>\n\n", ""), ("A:", "")])
def test_a_thinking_tag_that_the_template_left_open_is_the_prefill(render, byte_tokenizer, cue, prefill):
    assert (
        render("use <think>", byte_tokenizer(CONTENTS + "|{{ cue }}"), chat_template_kwargs={"cue": cue}).prefill
        == prefill
    )


def test_a_last_assistant_message_is_continued(render):
    prompt = render(chat(("user", "Sky?"), ("assistant", "It is")))
    assert (prompt.text, prompt.prefill) == ("[user]Sky?</s>[assistant]It is", "It is")


def test_truncation_shortens_the_content_and_keeps_both_ends_of_the_chat(render, write):
    settings = {"system_prompt": "Be brief.", "format_prompt": write("{{ content }} Box it.", "f.jinja")}
    prompt = render("0123456789" * 50, max_prompt_length=50, overlong="truncate", **settings)
    assert prompt.text == "[system]Be brief.</s>[user]012345 Box it.</s>[assistant]"
    assert len(prompt.tokens) == 50


def test_truncation_cuts_the_longest_message_first_and_whole_characters(render):
    messages = chat(("system", "Rules stay."), ("user", "é" * 99), ("assistant", "ok"), ("user", "Why?"))
    prompt = render(messages, max_prompt_length=72, overlong="truncate")
    assert [message["content"] for message in prompt.messages] == ["Rules stay.", "é" * 4, "ok", "Why?"]


def test_a_limit_below_the_template_itself_is_explained(render):
    with pytest.raises(UserError, match="no room for the content"):
        render("question", max_prompt_length=10, overlong="truncate")


def test_separate_accents_are_composed(render):
    assert render("cafe\u0301").tokens == render("caf\u00e9").tokens


def test_a_task_with_images_is_refused(byte_tokenizer):
    with pytest.raises(UserError, match="text only"):
        PromptRenderer(byte_tokenizer(), DataConfig()).render(Task("What is this?", images=["a.png"]))


@pytest.mark.real_model
def test_tokens_equal_those_of_a_real_models_own_template(render):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = tokenizer.apply_chat_template(chat(("user", "What is 12 × 3?")), add_generation_prompt=True)
    assert list(render("What is 12 × 3?", tokenizer).tokens) == expected["input_ids"]
