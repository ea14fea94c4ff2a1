"""Snapshots of a model's outputs, in the format of `fixtures/format*/answers.json`."""

import dataclasses
import json

import pandas as pd


def build_snapshot(model, rows):
    """Return the output tables of `model` on `rows` as JSON values, keyed by table name."""
    estimated_terms = model.terms().query("label not in ('aliased', 'ignored')").index
    tables = {
        "terms": model.terms(),
        "coefficients": model.coefficients(),
        "concurvity": model.concurvity().to_frame(),
        "path": model.path().tail(),
        "runners_up": model.runners_up().head(),
        "intervals": model.predict_interval(rows),
        "contributions": model.contributions(rows),
        "diagnostics": model.diagnostics(rows),
        "others": pd.DataFrame({"mean": model.predict(rows, "mean"), "se": model.predict_se(rows)}),
        "facts": pd.DataFrame([dataclasses.asdict(model.facts)]),
    }
    for name in estimated_terms:
        tables[f"effect of {name}"] = model.effect(name, simultaneous=True)[::25]
    return {
        name: json.loads(table.to_json(double_precision=12, date_format="iso"))
        for name, table in tables.items()
    }
