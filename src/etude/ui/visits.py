"""What passes between the browser and a tab.

The browser holds the place, which is the tab, the run, the step and so on, and sends it with each request. A tab is
drawn whole from that place and the run folders, so nothing that is shown can be left over from another run or step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from etude.ui.checking import Check
from etude.ui.talks import Talk


@dataclass
class Visit:
    """What the server keeps for one browser tab. It outlasts a reload."""

    check: Check | None = None
    guarded: dict[str, str] = field(default_factory=dict)
    """The form's slots that may hold a secret, as they were typed. The browser stores them only without it."""
    typed: dict[str, str] = field(default_factory=dict)
    """The latest request's `typed`, of which the browser does not store what may hold a secret."""
    talks: dict[str, Talk] = field(default_factory=dict)
    """Maps a run's name to the conversation with it."""


@dataclass
class Request:
    visit: Visit
    place: dict[str, str]
    """A tab may correct this, and the browser then puts it in its address."""
    slots: dict[str, str] = field(default_factory=dict)
    """The texts of the New run form."""
    typed: dict[str, str] = field(default_factory=dict)
    """What has been typed into the other tabs."""
    given: dict[str, str] = field(default_factory=dict)
    """For an action, the `data-` attributes of its button, and the values of the inputs that belong to it."""


@dataclass
class Drawn:
    html: str
    seconds: float = 2
    """How long the browser waits before it asks again."""
    more: dict[str, Any] = field(default_factory=dict)


class Tab(Protocol):
    @property
    def actions(self) -> Mapping[str, Callable[[Request], dict[str, Any] | None]]:
        """Maps each button's `data-action` to its handler, which may return changes to what the browser holds."""

    def draw(self, request: Request) -> Drawn: ...
