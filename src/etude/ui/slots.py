"""Decides which fields the form shows, and which of the browser's slots holds each one's text.

A key has a slot for each of its meanings. So LoRA's rank does not become VeRA's, a recipe's generator is not mixed
into the user's own data, and the reward is left out of SFT. Each text is still there when its meaning comes back.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from etude.config.algorithm import THROUGH_THE_REWARD, OfflineConfig
from etude.config.schema import kinds_of, sections_in
from etude.config.tree import Config
from etude.errors import UserError
from etude.ui import form

Slots: TypeAlias = Mapping[str, str]

GENERATOR = "data.generator.kind"
_BESIDE_FILES = f"{GENERATOR}@files"
_TAUGHT_REWARD = "reward@distill"
_ABOUT_THE_REWARD = ("reward", *(f"algorithm.{name}" for name in THROUGH_THE_REWARD))
"""A distillation needs no reward, so it takes over neither the one that the form held nor what acts through it."""
_UNUSED = "@unused"
_ALGORITHMS = sections_in(Config.model_fields["algorithm"].annotation)
_OFFLINE_KINDS = {kind for one in _ALGORITHMS if issubclass(one, OfflineConfig) for kind in kinds_of(one)}
_ONLY_ONLINE = ("reward", "rollout.", "data.generator.", "data.selection", "data.explore", "data.solved_at")
_ONLY_OFFLINE = ("data.max_reply_length",)
_WITH_SECRETS = ("reward", "tools", "kwargs", "url")


def shown_fields(slots: Slots) -> dict[str, form.Field]:
    """Maps the slot of each field that is shown to that field.

    A field that the algorithm does not use is shown only if the form was loaded with a text for it.
    """
    kinds = {key: slots.get(_slot(key, "", slots), "") for slot in slots if (key := _key(slot)).endswith(".kind")}
    found = {_slot(one.key, one.owner, slots): one for one in form.fields(kinds)}
    if _TAUGHT_REWARD in found:
        found[_TAUGHT_REWARD] = replace(found[_TAUGHT_REWARD], default="[]")
    return {slot: one for slot, one in found.items() if slot in slots or not slot.endswith(_UNUSED)}


def texts_in(slots: Slots) -> dict[str, str]:
    """Maps the key of each field that is shown to its text."""
    return {one.key: slots[slot] for slot, one in shown_fields(slots).items() if slot in slots}


def slots_for(texts: form.Texts) -> dict[str, str]:
    owners = {one.key: one.owner for one in form.fields(texts)}
    return {_slot(key, owners.get(key, ""), texts): text for key, text in texts.items()}


def generator_set_aside(slots: Slots) -> str | None:
    """Returns the kind of generator that was switched off when the user named their own data, if any."""
    is_aside = _slot(GENERATOR, "", slots) == _BESIDE_FILES and not slots.get(_BESIDE_FILES)
    return slots.get(GENERATOR) if is_aside else None


def may_hold_a_secret(slot: str) -> bool:
    return _key(slot).rpartition(".")[2] in _WITH_SECRETS


def storable(slots: Slots) -> dict[str, str]:
    """Returns the slots without their secrets, for the browser to store."""
    safe = {slot: text for slot, text in slots.items() if not may_hold_a_secret(slot)}
    for slot in filter(may_hold_a_secret, slots):
        with suppress(UserError):  # a secret cannot be found in a text that is only half typed, so that is left out
            safe[slot] = form.without_secrets(f"{_key(slot)}={slots[slot].strip()}").partition("=")[2]
    return safe


def _slot(key: str, owner: str, slots: Slots) -> str:
    is_offline = slots.get("algorithm.kind") in _OFFLINE_KINDS
    if key.startswith(_ONLY_ONLINE if is_offline else _ONLY_OFFLINE) and key != "rollout.tools":
        return key + _UNUSED
    if key in _ABOUT_THE_REWARD and slots.get("algorithm.kind") == "distill":
        return f"{key}@distill"
    if key == GENERATOR and (slots.get("data.train_files", "").strip() or _BESIDE_FILES in slots):
        return _BESIDE_FILES
    return f"{key}@{owner}" if key.startswith(("tuner.", "algorithm.")) and not key.endswith(".kind") else key


def _key(slot: str) -> str:
    return slot.partition("@")[0]
