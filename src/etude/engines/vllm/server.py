"""One vLLM server, and getting the policy's weights onto it. It may restart at any time, and forget them."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.rollout import VllmConfig
from etude.engines.vllm.checks import Needs, check_context, check_sampling
from etude.errors import RunError
from etude.system.endpoint import JsonServer, PassingError, Refusal
from etude.system.secrets import Secret, revealed

_QUICK_ROUTES, _QUICK_SECONDS = ("/v1/models", "/v1/unload_lora_adapter", "/health"), 10

OURS = "etude-"
"""The prefix of the name of any weights that Etude has put on a server."""


@dataclass(frozen=True)
class Weights:
    name: str
    """A name that is never used again, so that neither a cache nor a restart can confuse two versions."""
    folder: Path
    is_adapter: bool


class Server:
    def __init__(self, url: str | Secret, config: VllmConfig, needs: Needs) -> None:
        address = revealed(url).rstrip("/").removesuffix("/v1")
        self._http = JsonServer(address, config.api_key_env, config.timeout, largest_response=2**30)
        self._quick = JsonServer(address, config.api_key_env, min(config.timeout, _QUICK_SECONDS))
        self.url = self._http.url
        self._lock = threading.Lock()
        self._holding: Weights | None = None
        self._needs, self._base_name = needs, ""
        self.replays = False
        """Whether a reply drawn with a cut must be replayed, for its log-probs from before the cut."""

    def check(self) -> None:
        """Raises `RunError` if the server, as it was last started, cannot sample as the run needs."""
        base = self._models()[0]
        self._base_name = base["id"]

        def ask(route: str, body: dict[str, Any], remedy: str) -> Any:
            return self._call(route, body | {"model": self._base_name}, remedy)

        check_context(self.url, base.get("max_model_len"), self._needs)
        self.replays = check_sampling(self.url, ask, self._needs)

    def sample(self, route: str, body: dict[str, Any], weights: Weights) -> Any:
        self.load(weights)
        try:
            model = weights.name if weights.is_adapter else self._base_name
            self._check_holds(weights)
            answer = self._call(route, body | {"model": model, "cache_salt": weights.name})
            self._check_holds(weights)
        except PassingError:
            self._holding = None
            raise
        return answer

    def load(self, weights: Weights) -> None:
        with self._lock:
            if self._holding != weights:
                self.check()
                if not weights.is_adapter:
                    self._load_whole(weights)
                elif weights.name not in self.names():
                    self._load_adapter(weights)
                self._holding = weights

    def names(self) -> list[str]:
        """Returns the name of the model that the server serves, and then those of its adapters."""
        return [model["id"] for model in self._models()]

    def unload(self, name: str) -> None:
        self._call("/v1/unload_lora_adapter", {"lora_name": name})

    def _models(self) -> list[dict[str, Any]]:
        answer = self._call("/v1/models")
        with suppress(LookupError, TypeError):
            if (models := list(answer["data"])) and all(model["id"] for model in models):
                return models
        raise RunError(f"rollout.engine.url: {self.url} does not answer as a vLLM server does.")

    def _check_holds(self, weights: Weights) -> None:
        """Samples with these weights. A restarted server reports a lost adapter, but not lost whole weights."""
        if not weights.is_adapter and self._version() != weights.name:
            raise PassingError("had other weights than the run's")

    def _load_adapter(self, weights: Weights) -> None:
        try:
            rewritten = self._version().startswith(OURS)
        except RunError:  # only a server in development mode can tell, and only such a one can be rewritten
            rewritten = False
        if rewritten:
            raise RunError(f"The vLLM server at {self.url} holds another run's weights, not the model's. Restart it.")
        remedy = (
            "It needs --enable-lora, a high enough --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, "
            f"and must be able to read {weights.folder.parent}."
        )
        try:
            body = {"lora_name": weights.name, "lora_path": str(weights.folder)}
            self._send_weights("/v1/load_lora_adapter", body, remedy)
        except RunError:
            if weights.name not in self.names():  # another rank may have been quicker
                raise

    def _load_whole(self, weights: Weights) -> None:
        if self._version() != weights.name:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
            self._send_weights("/collective_rpc", body, f"It must be able to read {weights.folder.parent}.")
            # A reload empties the workers' image features, and the scheduler would go on counting on them.
            self._call("/reset_encoder_cache", {})
            self._call("/update_weight_version", {"new_version": weights.name})

    def _send_weights(self, route: str, body: Any, remedy: str) -> None:
        """Asks the server to load weights. It rejects them with HTTP 500, which is final if it is still healthy."""
        try:
            self._call(route, body, remedy)
        except PassingError as error:
            if not str(error).startswith("answered HTTP 500"):
                raise
            self._call("/health")
            raise RunError(f"The vLLM server at {self.url}{route} {error}") from None

    def _version(self) -> str:
        answer = self._call("/weight_info", None, "To take whole weights, it needs VLLM_SERVER_DEV_MODE=1.")
        return str(answer.get("weight_version")) if isinstance(answer, dict) else ""

    def _call(self, route: str, body: Any = None, remedy: str = "") -> Any:
        try:
            return (self._quick if route in _QUICK_ROUTES else self._http).call(route, body)
        except Refusal as refusal:
            if refusal.status == 404 and "The model `" in str(refusal):  # a restart has lost the adapter
                raise PassingError(str(refusal)) from None
            remedy = "Check the key in rollout.engine.api_key_env." if refusal.status == 401 else remedy
            raise RunError(f"The vLLM server at {self.url}{route} {refusal}. {remedy}".strip()) from None
        except PassingError as error:
            raise PassingError(f"{error}. {remedy}" if remedy and "HTTP" in str(error) else str(error)) from None
