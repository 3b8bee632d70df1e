"""Losses that are more than a formula."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class CtcLoss(Op):
    """The connectionist temporal classification loss of each sequence.

    Inputs: log probabilities by time, sequence and class; the targets, padded or joined end to
    end; and the lengths of the inputs and of the targets.
    """

    blank: int = 0
