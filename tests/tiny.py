"""Tiny random models and a character tokenizer, built on the spot, and the plain pass that fast paths must equal."""

import copy
import random
import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.testing import assert_close

from etude.config.tree import Config
from etude.loading.policies import attach_tuner
from etude.model.backend import choose_backend
from etude.model.policy import Policy
from etude.types import Trajectory

SPECIAL = ["<end>", "<user>", "<assistant>", "<unknown>"]
CHARACTERS = string.digits + string.ascii_lowercase + " .?+"
VOCABULARY = len(SPECIAL) + len(CHARACTERS)
END = 0
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # sharp enough attention that a wrong mask or position shows
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": END,
}
MIXED_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_dropout": 0.5}),
    "llama-biased-scaled": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED_WINDOWS}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma3": ("gemma3_text", {"head_dim": 8, "final_logit_softcapping": 3.0, **MIXED_WINDOWS}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
}
PLAIN = {
    "gpt2": ("gpt2", {}),
    "convolution-hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent": ("mamba", {"state_size": 4}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}),
}


def network(family="llama", seed=0, **changes):
    model_type, options = (FAST | PLAIN)[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | options | changes))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # gains of 1 and biases of 0 would hide a missing one
                parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def tokenizer():
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated"), decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", unk_token="<unknown>", chat_template=TEMPLATE
    )


def save_model(folder, family="llama", **changes):
    network(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def policy(model, dtype="float32", fast=True, device="cpu", **options):
    return Policy(model, choose_backend(device, dtype), fast=fast, **options)


def attach(model, tuner, seed=0, steps=10):
    return attach_tuner(model, Config(model={"path": "tiny"}, tuner=tuner, run={"seed": seed, "steps": steps}))


def tuned(family="llama", tuner="lora", dtype="float32", device="cpu", **options):
    """A policy that has already moved from its start."""
    model = network(family).to(device, getattr(torch, dtype))
    attach(model, {"rank": 2} if tuner == "lora" else tuner)
    moved = policy(model, dtype, fast=family in FAST, device=device, **options)
    disturb(moved.trainable().values(), 0.02)
    return moved


def disturb(parameters, size=0.05):
    """Moves trainable weights off their start, where an adapter adds nothing."""
    generator = torch.Generator().manual_seed(1)
    for parameter in parameters:
        parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def trajectory(prompt, reply):
    return Trajectory((*prompt, *reply), tuple(range(len(prompt), len(prompt) + len(reply))), (0.0,) * len(reply))


def random_groups(seed, shapes=((7, (1, 9, 4, 4, 2)), (1, (3, 12)), (12, (1, 1)), (3, (6,)))):
    """Each shape is a prompt's length and its replies' lengths."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(VOCABULARY) for _ in range(count)]

    prompts = [tokens(length) for length, _ in shapes]
    return [[trajectory(p, tokens(n)) for n in replies] for p, (_, replies) in zip(prompts, shapes, strict=True)]


def one_at_a_time(model, trajectories, temperature=1.0):
    """Log-probs by transformers alone: no batch, no padding, no cache."""
    each = []
    for one in trajectories:
        tokens, actions = (torch.tensor(ids, device=model.device) for ids in (one.tokens, one.actions))
        logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
        each.append((logits / temperature).log_softmax(-1)[actions - 1, tokens[actions]])
    return torch.cat(each)


def flat(groups):
    return [item for group in groups for item in group]


def gradient(policy, values):
    weights = torch.randn(len(values), generator=torch.Generator().manual_seed(0)).to(values.device)
    parts = torch.autograd.grad((values * weights).sum(), list(policy.trainable().values()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def assert_equals_plain_pass(policy, groups, temperature=0.7):
    ours = policy.logprobs(groups, temperature)
    plain = one_at_a_time(policy.network, flat(groups), temperature)
    assert_close(ours, plain, atol=5e-5, rtol=1e-5)
    ours, plain = gradient(policy, ours), gradient(policy, plain)
    assert plain.norm() > 0.1
    assert (ours - plain).norm() < 5e-5 * plain.norm()
