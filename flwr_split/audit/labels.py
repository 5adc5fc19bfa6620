"""Label recovery: reading labels from the gradients that the server is sent."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flwr_split.audit.decoders import decode, variance_explained
from flwr_split.audit.examples import Examples, check_enough
from flwr_split.audit.findings import Finding, estimate
from flwr_split.audit.wiretap import Wiretap


def recover_labels(wiretap: Wiretap, known: Examples, victims: Examples, seed: int = 0) -> Finding:
    """Guess the `victims`' labels from the gradients that come back to the body.

    Without a tail, the only negative entry of a gradient names the class. With one, a victim
    gets the label of the `known` record whose gradient points most nearly the same way. For
    quantities, a decoder learns from the body's results and their gradients together. The
    score is that of `sent_labels`.
    """
    check_enough(known.patients, "records that the attacker knows")
    results, gradients = (t.flatten(1) for t in wiretap.gradients(victims.inputs, victims.labels))
    if not victims.regression and not wiretap.tail:
        return sent_labels(gradients.argmin(1), victims, seed)
    seen = [t.flatten(1) for t in wiretap.gradients(known.inputs, known.labels)]
    if victims.regression:
        unknown = torch.hstack([results, gradients])
        guesses = decode(torch.hstack(seen), known.labels.float(), known.patients, unknown, seed)
    else:
        ours, theirs = (F.normalize(t.double(), eps=1e-300) for t in (gradients, seen[1]))
        guesses = known.labels[(ours @ theirs.T).argmax(1)]
    return sent_labels(guesses, victims, seed)


def sent_labels(sent: Tensor, victims: Examples, seed: int = 0) -> Finding:
    """Score the labels that the server holds for the `victims` against their true ones.

    For classes the score is "accuracy", and chance is the share of the commonest class. For
    quantities it is "r2", and chance is 0.
    """
    check_enough(victims.patients, "records whose labels are sought")
    labels, patients = victims.labels, victims.patients
    sent = sent.reshape(labels.shape)
    if victims.regression:
        r2 = variance_explained(sent, labels, labels, patients, seed)
        return Finding({"r2": r2}, len(victims))
    right, chance = (sent == labels).numpy(), int(labels.bincount().max()) / len(labels)
    scores = estimate(
        lambda rows: {"accuracy": right[rows].mean()}, [patients], {"accuracy": chance}, seed
    )
    return Finding(scores, len(victims))
