"""Turns a hidden state into one number: a critic's value, or a reward model's score."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from etude.errors import UserError

_USUAL_WIDTH = 512


class ScalarHead(nn.Module):
    """A linear head that starts at 0. It divides by the width, so that one Adam learning rate suits any model."""

    def __init__(self, network: Any, *, bias: bool) -> None:
        super().__init__()
        width = network.get_output_embeddings().in_features
        self.weight = nn.Parameter(torch.zeros(width, device=network.device))
        self.bias = nn.Parameter(torch.zeros((), device=network.device)) if bias else None

    @property
    def direction(self) -> Tensor:
        return self.weight * (_USUAL_WIDTH / len(self.weight))

    def forward(self, states: Tensor) -> Tensor:
        outputs = states.float() @ self.direction
        return outputs if self.bias is None else outputs + self.bias


def as_classifier(network: Any, head: ScalarHead, pad_token: int | None) -> Any:
    """Returns the reward model as a transformers sequence classifier, which shares the network's body."""
    config = copy.deepcopy(network.config)
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = pad_token
    try:
        with torch.device("meta"):
            classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    except ValueError:
        classifier = None
    score = getattr(classifier, "score", None)
    if classifier is None or not isinstance(score, nn.Linear) or score.bias is not None:
        raise UserError(
            f"transformers has no linear classifier for {config.model_type} models, so this reward model cannot "
            "leave Etude. Use its run folder as a reward: reward=RUN_DIR."
        )
    setattr(classifier, classifier.base_model_prefix, network.base_model)
    score.weight = nn.Parameter(head.direction.detach()[None].to(network.dtype))
    return classifier.requires_grad_(False).eval()
