"""Picks the oracle that a reference needs."""

from ampcheck._floors import Floor
from ampcheck._oracle.evidence import Evidence
from ampcheck._oracle.formula_evidence import FormulaEvidence
from ampcheck._oracle.reference import Reference


def evidence_for(
    reference: Reference, tensor: str, needs_bound: bool = True, floor: Floor | None = None
) -> Evidence:
    if not reference.op.in_pytorch:
        return FormulaEvidence(reference, tensor, needs_bound)
    from ampcheck._oracle.pytorch.evidence import TorchEvidence  # PyTorch is optional

    return TorchEvidence(reference, tensor, needs_bound, floor or Floor())  # type: ignore[arg-type]
