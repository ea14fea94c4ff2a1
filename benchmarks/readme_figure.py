"""Draw the README's figure: `python benchmarks/readme_figure.py`."""

from pathlib import Path

from matplotlib.figure import Figure

import rankgam

ROOT = Path(__file__).parent.parent


def main():
    model = rankgam.fit(ROOT / "examples" / "auto_mpg.csv", "mpg")
    figure = Figure(figsize=(11, 3), layout="constrained")
    overview, *effects = figure.subplots(1, 3)
    model.plot("overview", axes=overview)
    model.plot("effects", ["weight", "year"], axes=effects)
    figure.savefig(ROOT / "docs" / "images" / "auto_mpg.png", dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
