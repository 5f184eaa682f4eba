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
from etude.model.quantization import read_weights
from etude.model.recompute import Recompute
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
TOP_2 = {"num_experts_per_tok": 2}
SHARED_EXPERT = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24, **TOP_2}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 1.5}
DELTA_RULE = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4},
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
GEMMA4 = {
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": MIXED_WINDOWS["layer_types"] * 2},
    **{"head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
    **{"sliding_window": 5, "final_logit_softcapping": 3.0, "initializer_range": 0.1},
}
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
    "phi3": ("phi3", {"head_dim": 8, "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5}}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", MIXED_WINDOWS),
    "granite": ("granite", GRANITE),
    "gemma2": (
        "gemma2",
        {"head_dim": 8, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"}
        | MIXED_WINDOWS,
    ),
    "gemma4": ("gemma4_text", GEMMA4),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 4, "moe_intermediate_size": 16, **TOP_2},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, **TOP_2}),
    "granite-moe": ("granitemoe", {"num_local_experts": 4, **GRANITE, **TOP_2}),
    "olmoe": ("olmoe", {"num_experts": 4, "clip_qkv": 1.5, **TOP_2}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "head_dim": 8, "swiglu_limit": 1.5, **MIXED_WINDOWS, **TOP_2}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "qwen3.5": ("qwen3_5_text", DELTA_RULE),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_RULE | SHARED_EXPERT),
}
FAMILIES_ON_TORCH_OPS = list(FAST)[list(FAST).index("phi3") :]
"""These are so many that tests on the emulated GPU run them with the kernels' torch fallbacks."""
FAMILIES_ON_KERNELS = [family for family in FAST if family not in FAMILIES_ON_TORCH_OPS]
MIXTURES = [family for family, (_, options) in FAST.items() if "num_experts_per_tok" in options]
PLAIN = {
    "gpt2": ("gpt2", {}),
    "other-mixture": ("qwen2_moe", SHARED_EXPERT),
    "recurrent": ("mamba", {"state_size": 4}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}),
}


def network(family="llama", seed=0, **changes):
    model_type, options = (FAST | PLAIN)[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | options | changes))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name.endswith("_bias"):  # gains of 1 and biases of 0 would hide a missing one
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("A_log"):  # or a recurrent state would be forgotten within a token
                tensor -= 4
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


def policy(model, dtype="float32", fast=True, device="cpu", recompute=False, offload=False, **options):
    return Policy(model, choose_backend(device, dtype), fast=fast, recompute=Recompute(recompute, offload), **options)


def attach(model, tuner, seed=0, steps=10):
    return attach_tuner(model, Config(model={"path": "tiny"}, tuner=tuner, run={"seed": seed, "steps": steps}))


def tuned(family="llama", tuner="lora", dtype="float32", device="cpu", quantize=None, **options):
    """A policy that has already moved from its start."""
    model = network(family).to(device, getattr(torch, dtype))
    if quantize:
        read_weights(model, model.device, quantize)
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
