"""Upgrades of a model file's `model` object from older format versions."""

from typing import Any

# Format 1 has one borderline flag. A selectable term with a larger p-value is taken to be
# borderline in its effect, and any other term in the model in its nonlinear component.
FORMAT_1_BORDERLINE_P_VALUE = 1e-5


def _upgrade_format_1(model: dict[str, Any]) -> dict[str, Any]:
    """Return `model` in format 2, with values for the new keys that leave its answers unchanged."""
    for term in [*(effect["part"] for effect in model["effects"]), *model["noise"]["parts"]]:
        if term is not None:
            term["term"]["kind"] = "factor" if term["term"]["edges"] is None else "spline"
    for effect in model["effects"]:
        is_selectable = effect["column"]["request"] == "free"
        is_weak = is_selectable and (effect["p_effect"] or 0) > FORMAT_1_BORDERLINE_P_VALUE
        is_borderline_effect = effect["borderline"] and (is_weak or effect["label"] == "zero")
        effect |= {
            "borderline_effect": is_borderline_effect,
            "borderline_curve": effect["borderline"] and not is_borderline_effect,
            "put_back": None,
            "rivals": [],
            "confounds": [],
            "freedom": None,
            "is_contradicted": False,
            "gap_shift": 0.0,
            "values": None,
            "counts": None,
        }
        effect["column"] |= {"period": None, "sign": 0}
    model["noise"] |= {
        "fit_variance": None,
        "usual_weight": None,
        "within_scale": None,
        "mean_power": 1.0,
        "log_mean": 0.0,
        "mean_parts": [],
        "mean_bounds": [0.0, 0.0],
    }
    model["options"] |= {"missing": "drop", "bounds": False}
    model["facts"] |= {
        "groups_apart": [],
        "series": [],
        "clustered_by": None,
        "order_correlation": None,
        "telling_gaps": [],
        "better_link": None,
    }
    return model | {"stages": [], "pairs": [], "groups": [], "link": {}, "moments": None}


def _upgrade_format_2(model: dict[str, Any]) -> dict[str, Any]:
    """Return `model` in format 3. It has no label probabilities, series or tail variances."""
    for effect in model["effects"]:
        effect["probability"] = None
    model["facts"]["rows_duplicated"] = 0
    return model | {"series": [], "tails": []}


MIGRATIONS = [_upgrade_format_1, _upgrade_format_2]  # entry i upgrades version i + 1
MODEL_FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate_model(model: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade `model` from format `version` to `MODEL_FORMAT_VERSION`. It may be modified."""
    for upgrade in MIGRATIONS[version - 1 :]:
        model = upgrade(model)
    return model
