"""Attacks that measure what a trained model and its cut give away. Knows nothing of Flower."""

from flwr_split.audit.distance import total_variation
from flwr_split.audit.examples import Examples
from flwr_split.audit.findings import Estimate, Finding
from flwr_split.audit.labels import recover_labels, sent_labels
from flwr_split.audit.membership import loss_attack, most_true_positives, shadow_attack
from flwr_split.audit.picture import draw
from flwr_split.audit.reconstruction import Reconstruction, reconstruct
from flwr_split.audit.wiretap import Wiretap

__all__ = [
    "Estimate",
    "Examples",
    "Finding",
    "Reconstruction",
    "Wiretap",
    "draw",
    "loss_attack",
    "most_true_positives",
    "reconstruct",
    "recover_labels",
    "sent_labels",
    "shadow_attack",
    "total_variation",
]
