"""Checkpoints hold these tags and orders, so renaming a class or moving a field must not change them."""

import json
from dataclasses import fields

import pytest

from etude.data.saved_values import STORED_FIELDS, as_json, from_json
from etude.images.image_ref import ImageRef, ImageRefs
from etude.types import Episode, Group, Task, Trajectory


def tag(name, value):
    return {"\0type": [name, value]}


@pytest.mark.parametrize("name", STORED_FIELDS)
def test_every_field_is_stored(name):
    kind, stored = STORED_FIELDS[name]
    assert sorted(stored) == sorted(field.name for field in fields(kind))


def test_a_group_in_format_1_is_read_and_written_again():
    image, empty = tag("picture", ["abc", tag("tuple", [4, 3]), "/a.png", True]), tag("tuple", [])
    task = tag("task", ["p", "a", tag("pictures", [image]), {"k": 1}, "id", "origin"])
    trajectory = tag("trajectory", [tag("tuple", [5, 6]), tag("tuple", [1]), tag("tuple", [-0.5]), empty])
    episode = tag("episode", [tag("tuple", [trajectory]), empty, "r", "eos", 2, 0.25, 1.0, {"s": 3}, 0.5, {"e": 1}])
    stored = tag("group", [task, tag("tuple", [episode]), None])

    images = ImageRefs([ImageRef(digest="abc", size=(4, 3), source="/a.png", lossy=True)])
    expected = Group(
        task=Task(prompt="p", answer="a", images=images, extra={"k": 1}, id="id", origin="origin"),
        episodes=(
            Episode(
                trajectories=(Trajectory(tokens=(5, 6), actions=(1,), sampler_logprobs=(-0.5,)),),
                messages=(),
                reply="r",
                stop="eos",
                policy_version=2,
                entropy=0.25,
                reward=1.0,
                scores={"s": 3},
                env_reward=0.5,
                events={"e": 1},
            ),
        ),
    )
    assert from_json(json.dumps(stored)) == expected
    episode["\0type"][1] += [None, False, None, None, empty]  # the fields that have been added since
    trajectory["\0type"][1] += [empty, tag("bytes", "")]
    assert json.loads(as_json(expected)) == stored
