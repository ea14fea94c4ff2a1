"""Conversion between `Results` and JSON-compatible objects, checked against the schema."""

from typing import Any

import msgspec
import numpy as np

from rankgam.design.terms.basis import Basis, CyclicBasis, FactorBasis, SplineBasis
from rankgam.results import Results
from rankgam.storage import schema


def serialise_results(results: Results) -> Any:
    """Return `results` as dicts and lists with exactly the keys of `schema.Model`.

    msgspec encodes only fields, so the class attribute `Basis.kind` and the property
    `Effect.borderline` are added here.
    """
    model = msgspec.to_builtins(results, enc_hook=lambda array: array.tolist())
    stored_terms = model["noise"]["parts"] + model["noise"]["mean_parts"]
    fitted_terms = results.noise.parts + results.noise.mean_parts
    for stored, fitted_term in zip(stored_terms, fitted_terms, strict=True):
        stored["term"]["kind"] = fitted_term.term.kind
    for stored, effect in zip(model["effects"], results.effects, strict=True):
        stored["borderline"] = effect.borderline
        if effect.part is not None:
            stored["part"]["term"]["kind"] = effect.part.term.kind
    for stored, interaction in zip(model["pairs"], results.pairs, strict=True):
        for margin, basis in zip(stored["term"]["margins"], interaction.term.margins, strict=True):
            margin["kind"] = basis.kind
    for index, record in enumerate(results.interaction_scores or ()):
        model["interaction_scores"][index]["margin"]["kind"] = record.margin.kind
    return msgspec.to_builtins(msgspec.convert(model, schema.Model))


def deserialise_results(model: Any) -> Results:
    """Return the results in `model`, a parsed JSON object of the current format version."""
    validated = msgspec.convert(model, schema.Model)
    return msgspec.convert(validated, Results, from_attributes=True, dec_hook=_decode_custom_type)


def _decode_custom_type(target_type: type, value: Any) -> Any:
    """Convert `value` to one of the two types that msgspec does not know: a basis or an array."""
    if target_type is not Basis:
        # The only array that the schema holds as a tuple is an interaction's `directions`.
        return np.array(value, dtype=np.intp if isinstance(value, tuple) else float)
    if isinstance(value, schema.SplineBasis):
        basis_type = CyclicBasis if isinstance(value, schema.CyclicBasis) else SplineBasis
        return basis_type(np.array(value.edges), np.array(value.pieces))
    return FactorBasis(np.array(value.pieces))
