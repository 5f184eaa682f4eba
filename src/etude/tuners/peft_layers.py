"""Tuners built on PEFT's own layers: VeRA, FourierFT, and a user's saved adapter. No other tuner imports PEFT."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.fourierft import FourierFTLayer
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor, nn

from etude.config.tuner import FourierFtConfig, Targeted, VeraConfig
from etude.errors import UserError
from etude.kernels.lazy import dense
from etude.model.adapted import LINEAR_TYPES, AdaptedLinear, merge_adapted, record_tying
from etude.model.backend import is_out_of_memory
from etude.model.experts import StackUpdate
from etude.model.quantization import is_quantized, make_plain
from etude.model.vocabulary import resize_vocabulary
from etude.system.hub import from_cache_if_offline
from etude.system.seeds import derive_seed
from etude.tuners.base import PeftFiles, Tuner
from etude.tuners.full import train_fully
from etude.tuners.targets import Targets, find_targets

_NAME = "default"


class PeftLinear(AdaptedLinear):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer.get_base_layer())
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = self.base.weight.dtype != torch.float32  # PEFT would multiply in its float32 weights' precision
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=narrow, cache_enabled=False):
            outputs: Tensor = self.layer(inputs)
        return outputs.to(inputs.dtype)

    @torch.no_grad()
    def merged(self) -> tuple[Tensor, Tensor | None]:
        """Returns the merged weight and bias. PEFT merges only in place, so it gets a float32 copy of the base."""
        originals = dict(self.base.named_parameters())
        try:
            for name, parameter in originals.items():
                values = dense(parameter.to(torch.float32, copy=True))
                setattr(self.base, name, nn.Parameter(values, requires_grad=False))
            with torch.autocast(self.base.weight.device.type, enabled=False):
                self.layer.merge()
            return self.base_weight, self.base.bias
        finally:
            self.layer.merged_adapters.clear()
            for name, parameter in originals.items():
                setattr(self.base, name, parameter)


def _split_adapter(wrapper: Any) -> tuple[Any, dict[str, StackUpdate]]:
    """Returns the router or the experts inside PEFT's wrappers, and each wrapper's update."""
    updates = {}
    while hasattr(wrapper, "parameter_name"):
        up, down, count = wrapper.lora_B[_NAME].weight, wrapper.lora_A[_NAME].weight, wrapper.num_experts
        factors = (up.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous(), down.unflatten(0, (count, -1)))
        updates[wrapper.parameter_name], wrapper = StackUpdate(*factors, wrapper.scaling[_NAME]), wrapper.base_layer
    return wrapper, updates


class _PeftTuner(Tuner):
    _saves_embeddings = False

    def adopt(self, model: Any) -> None:
        """Replaces each of PEFT's modules with a stand-in that the fast path can run and merge."""
        self._model = model
        self._theirs: dict[str, Any] = {}
        self._ours: dict[str, nn.Module] = {}
        for name, module in self.network.named_modules():
            if isinstance(module, ModulesToSaveWrapper):
                self._theirs[name], self._ours[name] = module, module.modules_to_save[_NAME]
            elif isinstance(module, ParamWrapper) and type(module.get_base_layer()) not in LINEAR_TYPES:
                # The fast path reads the adapter's factors through this.
                vars(module)["split_adapter"] = partial(_split_adapter, module)
            elif isinstance(module, BaseTunerLayer) and type(module.get_base_layer()) in LINEAR_TYPES:
                self._theirs[name], self._ours[name] = module, PeftLinear(module)
                if isinstance(module, FourierFTLayer):  # otherwise it copies its indices to the device in every pass
                    module.indices[_NAME] = module.indices[_NAME].to(self.network.device)
        self._put(self._ours)
        for parameter in self.network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def merge(self) -> None:
        ours = self._ours.items()
        small = {name for name, layer in ours if isinstance(layer, PeftLinear) and is_quantized(layer.base)}
        self._put({name: module for name, module in self._theirs.items() if name not in small})
        merge_adapted(self.network)
        for module in self.network.modules():
            if isinstance(module, BaseTunerLayer):  # PEFT merges the rest in place
                make_plain(module)
        ends = (self.network.get_input_embeddings(), self.network.get_output_embeddings())
        if any(isinstance(end, BaseTunerLayer) for end in ends):  # merging into a tied weight would change both
            for plain in (getattr(end, "base_layer", end) for end in ends):
                plain.weight = nn.Parameter(plain.weight.detach().clone())
        with _quietly():
            self._model.merge_and_unload()
        record_tying(self.network)

    def as_peft(self) -> PeftFiles:
        self._put(self._theirs)
        tensors = peft.get_peft_model_state_dict(self._model, save_embedding_layers=self._saves_embeddings)
        self._put(self._ours)
        return PeftFiles(self._model.peft_config[_NAME].to_dict(), tensors)

    def _put(self, modules: dict[str, Any]) -> None:
        for name, module in modules.items():
            self.network.set_submodule(name, module)


class _FreshPeftTuner(_PeftTuner):
    config: Targeted

    def attach(self) -> None:
        self._targets = find_targets(self.network, self.config)
        with _quietly(), torch.random.fork_rng(devices=[]):
            self.adopt(peft.get_peft_model(self.network, self.peft_config(self._targets)))
        for module in self._targets.saved.values():
            train_fully(make_plain(module))

    def peft_config(self, targets: Targets) -> Any:
        raise NotImplementedError

    def random_tensors(self) -> dict[str, Tensor]:
        """Returns PEFT's fixed random tensors. They are saved, since another release might draw them differently."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return dict(self.random_tensors())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.random_tensors().items():
            tensor.copy_(state[name])

    def as_peft(self) -> PeftFiles:
        return self._targets.with_saved_modules(super().as_peft())


class Vera(_FreshPeftTuner):
    """VeRA: W + diag(b) B diag(d) A. Only b and d train, and all layers share the random A and B."""

    config: VeraConfig

    def peft_config(self, targets: Targets) -> Any:
        vera_settings = self.config.model_dump(include={"projection_prng_key", "d_initial"})
        return peft.VeraConfig(
            r=self.config.rank, vera_dropout=self.config.dropout, target_modules=targets.names, **vera_settings
        )

    def random_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self._model.base_model, name)[_NAME] for name in ("vera_A", "vera_B")}


class FourierFt(_FreshPeftTuner):
    """FourierFT: W plus the inverse Fourier transform of a sparse, trainable spectrum."""

    config: FourierFtConfig

    def peft_config(self, targets: Targets) -> Any:
        for name, layer in targets.layers.items():
            if (asked := self.config.n_frequency) > layer.weight.numel():
                raise UserError(f"tuner.n_frequency is {asked}, but {name} has {layer.weight.numel()} weights.")
        return peft.FourierFTConfig(
            **self.config.model_dump(include={"n_frequency", "scaling"}),
            target_modules=targets.names,
            random_loc_seed=derive_seed(self.seed, "fourierft") % 2**31,
            init_weights=True,  # True means zeros; PEFT's default starts from a random spectrum
        )

    def random_tensors(self) -> dict[str, Tensor]:
        return {name: layer.indices[_NAME] for name, layer in self._theirs.items()}


class SavedAdapter(_PeftTuner):
    """Continues training a PEFT adapter from a folder or the hub. Its dropout stays off."""

    def __init__(self, network: Any, path: str) -> None:
        self._path = path
        super().__init__(network, config=None, seed=0, steps=0)

    def attach(self) -> None:
        try:
            with _quietly(), from_cache_if_offline(self._path):
                warnings.filterwarnings("error", "Found missing adapter keys")
                config = peft.PeftConfig.from_pretrained(self._path)
                if config.is_prompt_learning:
                    raise ValueError("it adds tokens to the prompt, and only adapters of weights can be trained")
                config.task_type, config.inference_mode = None, False
                self._saves_embeddings = _fit_vocabulary(self.network, self._path)
                if self.network.device.type == "meta":
                    self.adopt(peft.get_peft_model(self.network, config))
                else:
                    options: dict[str, Any] = {
                        "is_trainable": True,
                        "config": config,
                        "key_mapping": self._key_mapping(),
                    }
                    self.adopt(peft.PeftModel.from_pretrained(self.network, self._path, **options))
        except Exception as error:  # the hub client, the file formats and PEFT each raise their own types
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"model.adapter: cannot load {self._path} onto model.path: {cause}") from error

    def _key_mapping(self) -> dict[str, str] | None:
        """Returns the key renames for an adapter trained on only the language model of a vision-language model."""
        inner = next(name for name, module in self.network.named_modules() if module is self.network.get_decoder())
        if inner.startswith("model.") and any(".model.model.layers." in key for key in saved_tensors(self._path)):
            return {r"^model\.layers\.": f"{inner}.layers."}
        return None


def saved_tensors(adapter: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = peft.load_peft_weights(adapter, device="cpu")
    return tensors


def adapters_vocabulary(adapter: str) -> int | None:
    """Returns how many tokens an adapter embeds, if it brings its own embedding or head."""
    pattern = re.compile(
        r"\.(embed_tokens|wte|embed_in|embeddings|word_embeddings|lm_head)(\.\w+)*?(?<!lora_[AB])\.weight$"
    )
    return next((len(one) for key, one in saved_tensors(adapter).items() if pattern.search(key)), None)


def _fit_vocabulary(network: Any, adapter: str) -> bool:
    """Resizes the network for an adapter that was trained with added tokens. Returns whether it brings their rows."""
    if (rows := adapters_vocabulary(adapter)) is not None:
        resize_vocabulary(network, rows)
    return rows is not None


def write_adapter(files: PeftFiles, folder: Path, base: str, dtype: torch.dtype, kind: type | None = None) -> None:
    """Writes a PEFT adapter to `folder`. `kind` is the base model's class, unless that is a plain causal LM."""
    usage = {"base_model_name_or_path": base, "task_type": None if kind else "CAUSAL_LM", "inference_mode": True}
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__} if kind else None
    with _quietly():
        peft.get_peft_config(files.config | usage).save_pretrained(str(folder), auto_mapping_dict=mapping)
    tensors = {name: t.detach().to(dtype, copy=True).contiguous() for name, t in files.tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def with_adapter(network: Any, folder: Path) -> Any:
    """Loads the adapter in `folder` onto `network`, with plain PEFT."""
    _fit_vocabulary(network, str(folder))
    with _quietly():
        return peft.PeftModel.from_pretrained(network, folder).eval()


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences PEFT's warnings about tied weights and transposed layers, which this module handles."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
