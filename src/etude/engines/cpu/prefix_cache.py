"""The keys and values of finished replies that another turn may go on from."""

from dataclasses import dataclass

from torch import Tensor

from etude.engines.interface import Request


@dataclass(frozen=True)
class CachedPrefix:
    tokens: tuple[int, ...]
    """The tokens that are cached, which are all but the reply's last."""
    prompt: list[Tensor]
    """The prompt's keys and values, which a request's replies share.

    Each is [layers, 2, heads, length, head_dim], for the layers of one shape."""
    reply: list[Tensor]
    states: list[Tensor]
    """The recurrent layers' states after `tokens`."""
    routing: list[bytes]


class PrefixCache:
    """Keeps finished turns within a budget. What does not fit is computed again, so only speed and rounding change."""

    def __init__(self, budget_tokens: int, state_tokens: int = 0) -> None:
        """A turn's recurrent states count as `state_tokens` more tokens."""
        self._room, self._state_tokens = budget_tokens, state_tokens
        self._pasts: dict[int, dict[int, CachedPrefix]] = {}

    def prompt_of(self, handle: int) -> list[Tensor] | None:
        return next((past.prompt for past in self._pasts.get(handle, {}).values()), None)

    def fits(self, handle: int, prompt_length: int, reply_length: int) -> bool:
        return self._state_tokens + reply_length + (0 if handle in self._pasts else prompt_length) <= self._room

    def keep(self, handle: int, sample: int, past: CachedPrefix) -> None:
        self._room -= self._size(past, with_prompt=handle not in self._pasts)
        self._pasts.setdefault(handle, {})[sample] = past

    def take(self, request: Request) -> CachedPrefix | None:
        past = self.release(*request.continues) if request.continues else None
        return past if past and request.prompt[:-1][: len(past.tokens)] == past.tokens else None

    def release(self, handle: int, sample: int) -> CachedPrefix | None:
        if (past := self._pasts.get(handle, {}).pop(sample, None)) is not None:
            self._room += self._size(past, with_prompt=not self._pasts[handle])
            if not self._pasts[handle]:
                del self._pasts[handle]
        return past

    def _size(self, past: CachedPrefix, *, with_prompt: bool) -> int:
        return self._state_tokens + (len(past.tokens) if with_prompt else past.reply[0].shape[3])
