"""Decides what is written for a model whose thought has used up `rollout.thinking_budget`."""

from collections.abc import Sequence

from etude.chat.prefill import open_thought
from etude.chat.prompts import PromptRenderer
from etude.chat.thoughts import THOUGHT_TAG, split_thoughts

_PROMPT_TAIL = 32


def closing_tokens(renderer: PromptRenderer, prompt: Sequence[int], reply: Sequence[int]) -> tuple[int, ...]:
    """Returns the tokens that end the reply's thought in the model's own way, or none if it is not in a thought.

    An empty reply has had no budget at all. A model that is used to thinking is then given an empty thought.
    """
    form, tokenizer = renderer.reply_format, renderer.template.tokenizer
    tail = tokenizer.decode(list(prompt[-_PROMPT_TAIL:]), clean_up_tokenization_spaces=False)
    text = renderer.parser.text_of(reply, open_thought(tail), prompt[-1:])
    # A channel's closing stops short of the next header, so that the model may still choose a call over an answer.
    closing = form.style.closing if form.style.in_channels else form.thought_closing
    if (start := split_thoughts(text).unfinished_at) is not None:
        tag = next(THOUGHT_TAG.finditer(text, start))[0]
        if not form.style.markers and tag != form.style.opening.strip():  # the prompt has asked for other tags
            closing = f"\n{tag[0]}/{tag[1:]}\n"
        return renderer.tokens_after("a", closing)
    if not reply and form.thinks and not form.thought_marks_ending(tail) and not renderer.template.thinking_switch:
        return renderer.tokens_after(tail, form.style.opening + closing)
    return ()
