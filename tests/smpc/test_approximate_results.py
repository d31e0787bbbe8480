"""Whoever sees an approximate number, in whatever form, is told so."""

import io
import json
import zipfile

import pandas as pd
import pytest

import smpc
from protocols.job.report import Grid, Report, approximation_note, marked, marked_sentence
from tests.support import cohort
from tests.support.analyst import InMemory

HOW = "submit the request for the custodians' approval"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    consortium = InMemory(cohort.write(tmp_path_factory.mktemp("approximate")))
    return consortium.summary("stamp"), consortium.summary("stamp", where="serial > 1")


def test_only_the_approximate_columns_are_marked():
    grid = Grid(["Group", "n", "df", "Ratio", "p"], [["1", "20", "2", "-1.5", "<0.001"], ["2", "•", "", "NA", "0.5"]])
    report = Report("Fit", [Grid(grid.headers, grid.rows, estimates=["Ratio", "p"]), "n = 20, with 7 events."])
    assert marked(report, []) == report
    counts, both = marked(report, ["counts"]), marked(report, ["counts", "estimates"])
    assert counts.parts[0].rows == [["1", "≈20", "2", "-1.5", "<0.001"], ["2", "•", "", "NA", "0.5"]]
    assert both.parts[0].rows == [["1", "≈20", "2", "≈-1.5", "<0.001"], ["2", "•", "", "NA", "≈0.5"]]
    assert (counts.title, both.title) == ("Fit (approximate counts)", "Fit (approximate)")
    assert counts.parts[1] == "n ≈ 20, with ≈7 events."


@pytest.mark.parametrize(
    ("sentence", "counts", "both"),
    [
        ("n = 20. Log likelihood -31.5. AIC 67.", "n ≈ 20. Log likelihood ≈-31.5. AIC ≈67.", None),
        ("n = 20, with 7 events and 6 competing events.", "n ≈ 20, with ≈7 events and ≈6 competing events.", None),
        (
            "n = 9. Scale 2 (SE of its log 1).",
            "n ≈ 9. Scale 2 (SE of its log 1).",
            "n ≈ 9. Scale ≈2 (SE of its log ≈1).",
        ),
        ("Wald test: χ² = 3.2, df = 2", "Wald test: χ² = 3.2, df = 2", "Wald test: χ² ≈ 3.2, df = 2"),
        ("Fitted with 5 knots.", "Fitted with 5 knots.", None),
    ],
)
def test_the_numbers_in_a_sentence_are_marked_too(sentence, counts, both):
    kinds = [[], ["counts"], ["counts", "estimates"]]
    assert [marked_sentence(sentence, each) for each in kinds] == [sentence, counts, both or counts]


def test_a_result_of_the_first_version_claims_no_noise():
    note = approximation_note(["counts", "estimates"], None)
    assert "left out a few people" in note and "noise" not in note


@pytest.mark.parametrize("format", ["txt", "md", "html", "csv", "json", "svg"])
def test_each_file_says_how_far_off_it_is_and_how_to_get_exact_numbers(results, format):
    exact, close = (" ".join(each.export(format).decode().replace("&#x27;", "'").split()) for each in results)
    assert "Approximate" not in exact and "≈" not in exact
    assert "Approximate" in close and "3.0" in close and "approval" in close


def test_print_notebooks_and_tables_mark_the_numbers(results):
    _, close = results
    assert close.noise == 3 and HOW in close.approximation and repr(close).count("Approximate") == 1
    assert all(f"≈{close.records()[0]['n']:,}" in each for each in (repr(close), close._repr_html_()))
    frame = pd.read_csv(io.BytesIO(close.export("csv")))
    assert (frame.approximate[0], frame.noise[0], frame["mean"].dtype) == ("counts, estimates", 3, float)
    assert json.loads(close.export("json"))["approximation"] == close.approximation
    assert HOW in close.annotated().rows[0]["note"]
    assert HOW in zipfile.ZipFile(io.BytesIO(close.export("xlsx"))).read("xl/sharedStrings.xml").decode()


def test_a_study_names_its_approximate_results(results):
    study = smpc.Study("Both", dict(zip(("All", "Most"), results, strict=True)))
    assert study.tally == "All 2 analyses have a result. Approximate: Most (counts and estimates)."
