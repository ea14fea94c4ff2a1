"""The plain-text summary of a model, which fits on about one screen."""

from collections.abc import Iterable

from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.formatting import Note, format_name, measure_display_width
from rankgam.presentation.notes import build_model_notes, build_term_notes
from rankgam.presentation.term_summaries import (
    TermSummary,
    format_headline,
    summarise_interactions,
    summarise_main_effects,
)

SUMMARY_LINE_WIDTH = 100
MAX_SUMMARY_TERMS = 15  # with the notes, about one screen
SUMMARY_NAME_WIDTH = 22  # leaves room on the line for a slope and its interval
INTERACTION_NAME_WIDTH = 33  # their table has one column fewer
MIN_NOTE_INDENT = 18  # the usual headings fit, so most summaries are aligned alike
MAIN_EFFECT_HEADINGS = ("Column", "Label", "Size", "p effect", "p nonlinear")
INTERACTION_HEADINGS = ("Interaction", "Form", "Size", "p")
LEFT_ALIGNED_COLUMN_COUNT = 2  # the numeric columns that follow are right-aligned


def format_summary(model: FittedModel) -> str:
    """Return the headline of `model`, its tables of main effects and interactions, and notes."""
    main_effects = summarise_main_effects(model, MAX_SUMMARY_TERMS)
    interactions = summarise_interactions(model, MAX_SUMMARY_TERMS)
    term_notes = list(build_term_notes(model, MAX_SUMMARY_TERMS))
    model_notes = build_model_notes(model)
    indent = max(MIN_NOTE_INDENT, *(len(note.heading) + 2 for note in term_notes + model_notes))
    sections = [
        _wrap_text("", f"Model of {format_name(model.response)}. {format_headline(model)}"),
        _format_table(main_effects, MAIN_EFFECT_HEADINGS, SUMMARY_NAME_WIDTH),
        _format_table(interactions, INTERACTION_HEADINGS, INTERACTION_NAME_WIDTH),
        _format_notes(term_notes, indent),
        _format_notes(model_notes, indent),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_table(
    terms: list[TermSummary], headings: tuple[str, ...], name_width: int
) -> list[str]:
    """Return the lines of a table of `terms`: the columns in `headings`, then the description."""
    if not terms:
        return []
    rows = [headings]
    for term in terms:
        name = format_name(term.name, name_width)
        label = term.label + term.borderline_marks
        cells = (name, label, term.effect_size, term.p_effect, term.p_nonlinear)
        rows.append(cells[: len(headings)])
    widths = [max(map(measure_display_width, column)) for column in zip(*rows, strict=True)]
    descriptions = ["Effect", *(term.description for term in terms)]
    lines = []
    for row, description in zip(rows, descriptions, strict=True):
        prefix = ""
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - measure_display_width(cell))
            aligned = cell + padding if index < LEFT_ALIGNED_COLUMN_COUNT else padding + cell
            prefix += f"{aligned}  "
        lines += _wrap_text(prefix, description)
    return lines


def _format_notes(notes: Iterable[Note], indent: int) -> list[str]:
    return [line for note in notes for line in _wrap_text(note.heading.ljust(indent), note.text)]


def _wrap_text(prefix: str, text: str) -> list[str]:
    """Return the lines of `prefix` followed by `text`, wrapped with a hanging indent.

    `textwrap` is not used, because it counts a wide character as one column.
    """
    indent = " " * measure_display_width(prefix)
    first_word, *words = text.split(" ")
    lines = [prefix + first_word]
    for word in words:
        if measure_display_width(f"{lines[-1]} {word}") > SUMMARY_LINE_WIDTH:
            lines.append(indent + word)
        else:
            lines[-1] += f" {word}"
    return lines
