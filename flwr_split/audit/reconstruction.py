"""Reconstruction: rebuilding inputs from the activations that the server is sent."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from flwr_split.audit.decoders import decode, variance_explained
from flwr_split.audit.examples import Examples, check_enough
from flwr_split.audit.findings import Finding
from flwr_split.audit.networks import in_batches


@dataclass(frozen=True)
class Reconstruction(Finding):
    """A finding, with the victims' records, their activations and the inputs rebuilt from those."""

    inputs: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    activations: Tensor = field(repr=False)
    rebuilt: Tensor = field(repr=False)


def reconstruct(
    head: Callable[[Tensor], Tensor], known: Examples, victims: Examples, seed: int = 0
) -> Reconstruction:
    """Fit a decoder on the `known` records, and rebuild the `victims`, who are other patients.

    `head` gives the activations of a batch, as `Wiretap.activations` does. The score "r2" is
    the share of the mean input's squared error that the decoder removes: 0 by chance, and 1 for
    exact copies. Columns of a table count alike, whatever their units.
    """
    check_enough(known.patients, "records that the attacker knows")
    check_enough(victims.patients, "records to rebuild")
    seen, activations = (in_batches(head, side.inputs).float() for side in (known, victims))
    examples, inputs = known.inputs.float(), victims.inputs.float()
    rebuilt = decode(seen, examples, known.patients, activations, seed)
    r2 = variance_explained(rebuilt, inputs, examples, victims.patients, seed)
    return Reconstruction({"r2": r2}, len(victims), inputs, victims.labels, activations, rebuilt)
