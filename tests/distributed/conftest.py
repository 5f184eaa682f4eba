from functools import partial

import pytest

from etude.api.launch.here import everywhere, with_followers
from etude.api.launch.session import train_as


@pytest.fixture(scope="module")
def pair():
    """Trains in two processes. They are started once, since their imports take longer than their runs."""
    with with_followers(2, "cpu") as ranks:
        yield lambda config: everywhere(ranks, partial(train_as, config)).folder
