"""Checks a distillation's teacher without its weights, and loads it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from etude.algorithms.teacher_server import TeacherServer
from etude.algorithms.teachers import Teacher
from etude.chat.format_prompt import variable_name
from etude.chat.prompts import PromptRenderer
from etude.chat.teacher_prompts import TeacherPrompts
from etude.config.algorithm import DistillConfig
from etude.config.generator import Levelled
from etude.config.loading import replace
from etude.config.teacher import TeacherConfig
from etude.config.tree import Config
from etude.data.teacher_column import column_text, first_with_column
from etude.distributed.ranks import Ranks
from etude.errors import UserError
from etude.kernels.lazy import assign
from etude.loading.policies import count_tuned, load_tuned, load_untuned, longest_sequence, quantized_as
from etude.loading.prompting import load_prompting
from etude.model.linear import narrow_frozen_weights
from etude.model.loading import load_architecture, weights_fingerprint
from etude.model.policy import Policy
from etude.model.vision.processing import Processing
from etude.optim.learner import Learner
from etude.optim.micro_batches import Batch
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import is_run, lineage, open_model_or_run, starting_run

if TYPE_CHECKING:
    from etude.loading.plan import Plan

log = logging.getLogger("etude")

_SAMPLE = "A baker's 12 eggs cost $3.45, don't they?\n\n  def f(x):\n\treturn x**2  # 1234567 naïve 数学 🙂"
_SAME_FAMILY = "The teacher scores the student's own tokens, so choose one of the same family."


def check_teacher(plan: "Plan") -> None:
    """Raises `UserError` if the run has a teacher that cannot score this student's tokens."""
    if (settings := _settings(plan.config)) is None:
        return
    _check_other_settings(plan.config, settings)
    with _about_the_teacher():
        if settings.column:
            if variable_name(settings.column) in plan.renderer.format_columns:
                raise UserError(f"data.format_prompt shows {settings.column} to the student too. Remove one of them.")
            first_with_column([plan.data.rows, plan.sources.examples], settings.column)
        if settings.url:
            _check_server(plan, settings)
        else:
            _check_model(plan, _open(plan.config, settings)[0])


def describe_teacher(plan: "Plan") -> Iterator[str]:
    """Yields what `etude check` says of the run's teacher, if it has one."""
    if (settings := _settings(plan.config)) is None:
        return
    if settings.url:
        yield f"Teacher: {settings.model}, on a server that answers with the student's tokens"
    else:
        checkpoint, size = _open(plan.config, settings)[1], teacher_bytes(plan.config, plan.backend.dtype) / 2**30
        yield f"Teacher: {settings.path}{f' at step {checkpoint.step}' if checkpoint else ''}, which adds {size:.1f} GB"
    if settings.column and (task := first_with_column([plan.data.rows, plan.sources.examples], settings.column)):
        tokens = list(_prompts(plan, settings).render(task).tokens)
        yield f"\nA prompt as the teacher will see it ({task.id}, {len(tokens)} tokens):"
        yield plan.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def teacher_bytes(config: Config, dtype: torch.dtype) -> int:
    """Estimates the memory that a run's teacher takes in each process, beyond what it shares with the student."""
    if (settings := _settings(config)) is None or settings.url:
        return 0
    with _about_the_teacher():
        teacher, checkpoint = _open(config, settings)
        count = count_tuned(teacher, dtype)
        frozen = count.frozen_bytes(quantized_as(teacher), dtype)
    if _start_of(config) == _start_of(teacher) and not config.run.shard:
        student = count_tuned(config, dtype)
        frozen = 0 if student.in_adapters else min(student.trainable * dtype.itemsize, frozen)
    return frozen + (count.trainable * torch.float32.itemsize if checkpoint else 0)


def load_teacher(plan: "Plan", learner: Learner, ranks: Ranks) -> Teacher | None:
    """Returns the run's teacher, if it has one. A model is loaded on every rank, and a server is asked by rank 0."""
    if (settings := _settings(plan.config)) is None:
        return None
    if settings.url:
        return Teacher(partial(_ask, TeacherServer(settings), ranks), _prompts(plan, settings))
    with _about_the_teacher():
        policy, fingerprint = ranks.each(lambda: _load_policy(plan, settings))
    shared = 0 if plan.config.run.shard else share_frozen_weights(policy, learner.policy)
    total = sum(weight.numel() for weight in policy.parameters())
    log.info(f"The teacher is {settings.path}, which shares {shared:,} of its {total:,} parameters with the student.")
    forward = partial(policy.logprobs, temperature=plan.config.rollout.temperature)
    score, limit = partial(learner.outputs, forward=forward), _hard_limit(policy.network.config)
    return Teacher(score, _prompts(plan, settings), fingerprint, policy.processing is not None, limit)


def share_frozen_weights(teacher: Policy, student: Policy) -> int:
    """Makes each of the teacher's weights that equals one which the student never trains use the same memory.

    Weights are matched by their values, so any two tuners share what they can. Returns how many numbers are shared.
    """

    def key(weight: Tensor) -> tuple[Any, ...]:
        return type(weight), weight.shape, weight.dtype, weights_fingerprint({"": weight})

    trained, shared = set(student.trainable().values()), 0
    frozen = {key(weight): weight for weight in student.parameters() if weight not in trained}
    for weight in teacher.parameters():
        if (twin := frozen.get(key(weight))) is not None and torch.equal(weight, twin):
            assign(weight, twin.data)
            shared += weight.numel()
    return shared


def _settings(config: Config) -> TeacherConfig | None:
    return config.algorithm.teacher if isinstance(config.algorithm, DistillConfig) else None


@contextmanager
def _about_the_teacher() -> Iterator[None]:
    """Makes the enclosed code's errors name the teacher's setting, where they would name the student's."""
    try:
        yield
    except UserError as error:
        cause = str(error).removeprefix("model.path: ").replace("model.path", "the teacher's model.path")
        raise UserError(f"algorithm.teacher: {cause.strip()}") from None


def _open(student: Config, settings: TeacherConfig) -> tuple[Config, Checkpoint | None]:
    """Returns the config that loads the teacher to read this student's sequences, and a run's checkpoint."""
    assert settings.path is not None
    if settings.checkpoint != "last" and not is_run(settings.path):
        raise UserError(f"checkpoint is for a run folder, and {settings.path} is not one.")
    if settings.quantize and is_run(settings.path):
        raise UserError(f"{settings.path} is a run, which is held as it was trained. Remove quantize, or export it.")
    teacher, checkpoint = open_model_or_run(settings.path, settings.checkpoint if is_run(settings.path) else None, [])
    if teacher.algorithm.kind == "reward_model":
        raise UserError(f"{settings.path} is a reward model, which gives no log-probs. Use it as the reward.")
    changes = {
        "model.quantize": settings.quantize or teacher.model.quantize,
        "model.fast_path": student.model.fast_path,
        "data.min_pixels": student.data.min_pixels,
        "data.max_pixels": student.data.max_pixels,
        "data.max_prompt_length": longest_sequence(student) or sys.maxsize,
    }
    no_critic = {"algorithm.critic": "head"} if teacher.algorithm.kind == "ppo" else {}
    return replace(teacher, changes | no_critic), checkpoint


def _start_of(config: Config) -> tuple[Any, ...]:
    """Returns what decides a config's frozen weights, as far as can be told without reading them."""
    merged_adapter = config.model.adapter if config.tuner.kind != "peft" else None
    return config.model.path, bool(starting_run(config)), merged_adapter, config.model.quantize


def _prompts(plan: "Plan", settings: TeacherConfig) -> TeacherPrompts:
    column = settings.column
    return TeacherPrompts(plan.renderer, settings.prompt, lambda task: column_text(task, column) if column else None)


def _ask(server: TeacherServer, ranks: Ranks, batch: Batch) -> Tensor:
    return torch.tensor(ranks.on_rank_zero(lambda: server.logprobs([one for group in batch for one in group])))


def _load_policy(plan: "Plan", settings: TeacherConfig) -> tuple[Policy, str]:
    """Returns the teacher as a frozen policy, and a fingerprint of its weights."""
    config, checkpoint = _open(plan.config, settings)
    processing = _processing(plan, load_prompting(config)[1])
    if checkpoint:
        tuned = load_tuned(config, plan.backend, processing, training=True)  # which stores it as the student is stored
        tuned.restore(checkpoint)
        policy, fingerprint = tuned.policy, f"{tuned.fingerprint}+{checkpoint.files['weights.safetensors']}"
    else:
        policy = load_untuned(config, plan.backend, processing)
        fingerprint = weights_fingerprint(dict(policy.network.named_parameters()))
        if policy.fast and not processing:
            narrow_frozen_weights(policy.network)
    return policy.requires_grad_(False), fingerprint


def _processing(plan: "Plan", teachers: Processing | str) -> Processing | None:
    """Returns the teacher's image processor, if it spells images with the same tokens as the student's."""
    if plan.processing is None or isinstance(teachers, str):
        return None
    sizes = [(64, 64), (640, 427), (900, 1400)]
    return teachers if teachers.spell(sizes) == plan.processing.spell(sizes) else None


def _hard_limit(architecture: Any) -> int | None:
    """Returns the size of a model's table of positions. One with rotary positions has no hard limit."""
    text = architecture.get_text_config()
    return None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)


def _has_images(plan: "Plan") -> bool:
    return plan.data.has_images or any(task.images for task in plan.sources.examples)


def _check_other_settings(config: Config, settings: TeacherConfig) -> None:
    """Refuses settings with which a distillation cannot train. Its model may still be evaluated or served with them."""
    rollout, generator = config.rollout, config.data.generator
    if settings.url and rollout.temperature != 1:
        raise UserError("rollout.temperature must be 1, since a server gives a teacher's log-probs at temperature 1.")
    if settings.column and (rollout.env or rollout.agent):
        raise UserError("algorithm.teacher.column goes into a row's prompt, and an env or an agent writes its own.")
    if not config.reward and (config.data.selection != "all" or (generator and generator.kind == "proposer")):
        raise UserError("data.selection and a proposer go by how often a task is solved. Set reward.")
    climbs = isinstance(generator, Levelled) and generator.curriculum == "adaptive" and generator.levels != 1
    if climbs and not (config.reward or rollout.agent):
        log.warning(
            "With no reward, the curriculum never leaves the level that it starts at. Set reward, or "
            "data.generator.curriculum=uniform."
        )


def _check_server(plan: "Plan", settings: TeacherConfig) -> None:
    if _has_images(plan):
        raise UserError("a server is sent token ids alone, and the tasks have images. Give the model as the teacher.")
    text = _SAMPLE + "".join(plan.tokenizer.convert_ids_to_tokens(sorted(plan.renderer.stop_tokens)))
    TeacherServer(settings).check_tokenizer(text, plan.tokenizer.encode(text, add_special_tokens=False))


def _check_model(plan: "Plan", config: Config) -> None:
    architecture, (tokenizer, images) = load_architecture(lineage(config)[-1].model.path), load_prompting(config)
    if difference := _tokenizers_difference(plan.tokenizer, tokenizer):
        raise UserError(f"its tokenizer differs from the student's: {difference}. {_SAME_FAMILY}")
    rows = architecture.get_text_config().vocab_size
    sampled = min(len(plan.tokenizer), plan.architecture.get_text_config().vocab_size)
    if rows < sampled and not any(one.model.adapter for one in lineage(config)):  # an adapter may add rows
        raise UserError(f"it scores {rows:,} tokens, and the student can write {sampled:,}. {_SAME_FAMILY}")
    if _has_images(plan) and _processing(plan, images) is None:
        cause = "reads text only" if isinstance(images, str) else "turns an image into other tokens than the student"
        raise UserError(f"the tasks have images, and the teacher {cause}. {_SAME_FAMILY}")
    longest = plan.longest_prompt + plan.config.rollout.max_new_tokens
    if (limit := _hard_limit(architecture)) and longest > limit:
        raise UserError(f"it has {limit:,} positions, and a prompt and its reply may have {longest:,} tokens.")
    if (task := plan.first_task()) and _is_prompted_otherwise(plan, config, tokenizer, images):
        log.warning(
            "The teacher reads the student's prompts, and its own chat template or data settings would write "
            f"{task.id} otherwise. It teaches best if the student is prompted as the teacher was."
        )


def _is_prompted_otherwise(plan: "Plan", config: Config, tokenizer: Any, images: Processing | str) -> bool:
    task = plan.first_task()
    assert task is not None
    try:
        renderer = PromptRenderer(tokenizer, config.data, images, plan.tools.schemas)
        return renderer.render_whole(task).text != plan.renderer.render_whole(task).text
    except UserError:  # its format_prompt needs another column, or its template refuses these messages
        return True


def _tokenizers_difference(students: Any, teachers: Any) -> str | None:
    """Describes the first way in which the teacher would misread the student's ids. It may have further tokens."""
    ours, theirs = students.get_vocab(), teachers.get_vocab()
    if differing := sorted((index, token) for token, index in ours.items() if theirs.get(token) != index):
        index, token = differing[0]
        there = f"is {theirs[token]} for the teacher" if token in theirs else "is unknown to the teacher"
        return (
            f"{len(differing):,} of the student's {len(ours):,} tokens have other ids or none, such as {token!r}, "
            f"which is {index} for the student and {there}"
        )
    if students.encode(_SAMPLE, add_special_tokens=False) != teachers.encode(_SAMPLE, add_special_tokens=False):
        return "it has the same tokens, but splits a sample text into other ones"
    return None
