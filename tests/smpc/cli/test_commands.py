"""The analyst's commands, called in this process against real daemons."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import smpc
from protocols.errors import InvalidRequest
from smpc import combined, exports
from smpc._consortium import Job
from smpc.cli import generated
from smpc.cli.requests import command_line, fields_of
from tests.support import ROOT
from tests.support.analyst import call


@pytest.fixture
def folder(consortium, tmp_path, monkeypatch):
    """An analyst's own folder, as the current one."""
    for name in [name for name in os.environ if name.startswith("SMPC_")]:
        monkeypatch.delenv(name)
    shutil.copy(consortium.manifest_path, tmp_path / "consortium.toml")
    shutil.copy(consortium.manifest_path.with_name("codebook.toml"), tmp_path)
    shutil.copy(consortium.identity_path, tmp_path / "analyst.key")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def read(monkeypatch):
    """The request that a command line stands for, as its model."""
    requests = []
    monkeypatch.setattr(generated, "run_request", lambda request, *_: requests.append(request))

    def read(line):
        done = call(*shlex.split(line)[1:])
        assert done.code == 0, done.err
        return model_of(requests.pop())

    return read


def model_of(request):
    return combined.analysis_type(request["analysis"]).request_type.model_validate(request)


@pytest.mark.parametrize("analysis", combined.NAMES)
def test_each_analysis_has_a_command_that_reads_its_examples(analysis, read):
    shown = re.sub(r"\x1b\[[\d;]*m", "", call(analysis, "--help").out)
    for example in combined.analysis_type(analysis).examples:
        request = {"analysis": analysis, **example}
        assert read(command_line(request)) == model_of(request)
        assert f"smpc {analysis.replace('_', '-')}" in shown
    assert "--manifest" in shown


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("table_one a 'f(b, c),d' --no-correct", {"variables": ["a", "f(b, c)", "d"], "correct": False}),
        ("histogram x --breaks -5 0,.5 --sites a b", {"variable": "x", "breaks": [-5, 0, 0.5], "sites": ["a", "b"]}),
        ("histogram x 12", {"variable": "x", "breaks": 12}),
        ("t_test x --mu -1.5 --by g", {"variable": "x", "mu": -1.5, "by": "g"}),
        ("glm y~x --tests --family poisson", {"formula": "y~x", "tests": True, "family": "poisson"}),
        ("glm y~x --tests x z", {"formula": "y~x", "tests": ["x", "z"]}),
        ("glm y~x --predict x=1,g=007 x=2", {"formula": "y~x", "predict": [{"x": 1, "g": "007"}, {"x": 2}]}),
        ("rates e t --standard @standard.csv", {"event": "e", "time": "t", "standard": [{"age": 0, "weight": 2.5}]}),
        ("quality", {}),
    ],
)  # fmt: skip
def test_words_become_fields(line, fields, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("standard.csv").write_text("age,weight\n0,2.5\n", encoding="utf-8-sig")
    assert read(f"smpc {line}") == model_of({"analysis": line.split()[0], **fields})


def test_a_result_is_printed_and_written(folder, consortium):
    done = call("table", "sex", "died", "--json", "-o", "t.csv", "-o", "t.png", "--receipt", "r.json")
    assert json.loads(done.out)["cells"] == consortium.table("sex", "died").to_dict()["cells"]
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")
    assert call("show", "r.json", "-o", "again.csv").code == 0
    assert Path("again.csv").read_bytes() == Path("t.csv").read_bytes()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["-o", "absent/t.csv"], "there is no folder"),
        (["-o", "t.rtf"], "End its name"),
        (["-o", "x" * 300 + ".csv"], "Cannot write"),
        (["--receipt", "."], "Cannot write"),
        (["--receipt", "analyst.key"], "one of this command's inputs"),
        (["--receipt", "codebook.toml"], "one of this command's inputs"),
        (["--receipt", "t.json", "-o", "t.json"], "named twice"),
        (["-o", "t.png", "--plot", "bar"], "Did you mean 'bars'"),
        (["-o", "t.csv", "--table", "cell"], "Did you mean 'cells'"),
        (["--plot", "bars"], "needs an --output"),
    ],
)
def test_a_bad_output_stops_the_command_before_it_connects(folder, monkeypatch, words, advice):
    monkeypatch.setattr(smpc, "connect", None, raising=False)
    before = sorted(folder.iterdir())
    done = call("table", "sex", *words)
    assert done.code == 2 and advice in done.err and sorted(folder.iterdir()) == before


def test_a_result_outlives_a_failed_write(folder, monkeypatch):
    def write(path, content, real=exports.write):
        real(folder / "gone" / path if path.suffix == ".csv" else path, content)

    monkeypatch.setattr(exports, "write", write)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    done = call("table", "sex", "-o", "t.csv", "-o", "t.md")
    (kept,) = folder.glob("smpc-kept-*/*.json")
    assert done.code == 2 and str(kept.parent) in done.err and Path("t.md").exists()
    assert call("show", kept).out == done.out and "female" in done.out


@pytest.mark.parametrize(
    ("words", "code", "advice"),
    [
        (["kaplan"], 2, "Did you mean 'kaplan-meier'"),
        (["summary", "aeg"], 2, "Did you mean 'age'"),
        (["summary", "age", "--where", 'sex == "femal"'], 2, "Did you mean 'female'"),
        (["table", "sex", "died", "--columns", "stage"], 2, "given twice"),
        (["table", "sex", "--policy", "min_count=1"], 2, "go with --local"),
        (["summary", "age", "--where", "serial == 1"], 3, "Refused"),
    ],
)
def test_errors_have_advice_and_exit_codes(folder, words, code, advice):
    done = call(*words)
    assert done.code == code and advice in " ".join(done.err.replace("│", "").split())


def test_the_environment_names_the_consortium(folder, study, monkeypatch):
    (folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "Give --local" in call("table", "sex").err
    monkeypatch.setenv("SMPC_MANIFEST", str(folder / "consortium.toml"))
    assert call("table", "sex").code == 0
    told = call(
        "explain", "table", "sex", "--local", *study.files, "--codebook", study.codebook, "--policy", "min_count=12"
    )
    assert "at least 12 people" in told.out
    monkeypatch.setenv("SMPC_LOCAL", str(study.codebook.parent))
    assert "Unset one" in call("variables").err
    monkeypatch.delenv("SMPC_MANIFEST")
    assert "female, male" in call("variables").out


def test_a_study_writes_its_report_and_exits_with_the_refusal(folder):
    requests = [
        {"analysis": "table", "rows": "sex", "where": "serial == 1"},
        {"analysis": "quality", "variables": "bmi"},
    ]
    Path("plan.json").write_text(json.dumps(requests))
    assert list(json.loads(call("explain", "plan.json", "--json").out)) == ["table 1", "quality 2"]
    assert "inputs" in call("study", "plan.json", "-o", "plan.json").err
    done = call("study", "plan.json")
    assert done.code == 3 and "No result for 1 of 2" in done.out and "[2/2] quality 2: done" in done.err
    assert "Data quality" in Path("plan.html").read_text(encoding="utf-8")
    Path("plan.html").write_text("an earlier report")
    assert "plan-incomplete.html" in call("study", "plan.json").err
    assert Path("plan.html").read_text() == "an earlier report" and Path("plan-incomplete.html").exists()


def test_no_output_becomes_a_sites_data(folder, study):
    done = call("table", "sex", "--local", study.codebook.parent, "-o", study.codebook.with_name("out.csv"))
    assert done.code == 2 and "a site's data" in done.err


def test_an_interrupted_study_keeps_what_has_run(folder, monkeypatch):
    def await_record(self, work):
        if "stage" in self.analyst_job.request_text:
            raise KeyboardInterrupt
        work.result()

    monkeypatch.setattr(Job, "await_record", await_record)
    Path("plan.json").write_text(json.dumps([{"analysis": "table", "rows": rows} for rows in ("sex", "stage")]))
    assert call("study", "plan.json", "-o", "out.md").code == 6
    assert all(words in Path("out.md").read_text(encoding="utf-8") for words in ("female", "was interrupted"))


def python(*words, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, check=True)


def test_the_shell_completes_variables(folder):
    typed = {"_SMPC_COMPLETE": "complete_bash", "COMP_WORDS": "smpc summary age --by s", "COMP_CWORD": "4"}
    assert {"sex", "stage"} <= set(python("-m", "smpc", **typed).stdout.split())


def test_only_what_a_call_needs_is_loaded(folder):
    def loaded(*words):
        return {line.split("|")[-1].strip() for line in python("-X", "importtime", *words).stderr.splitlines()}

    assert loaded("-c", "import smpc").isdisjoint({"numpy", "pydantic", "typer", "logging", "ssl"})
    unwanted = {"scipy", "matplotlib", "polars", "rich", "fastapi", "xlsxwriter", "protocols.models.model"}
    assert not loaded("-m", "smpc", "table", "sex", "died", "--no-fisher", "--explain") & unwanted
    assert not loaded("-m", "smpc", "histogram", "age") & unwanted


@pytest.mark.parametrize("words", [["18,5; 25"], ["2,5", "7,5"], ["18,5, 25"], ["1,000"], ["0,05"]], ids=str)
def test_a_comma_that_may_be_within_a_number_is_rejected(words):
    breaks = fields_of(combined.analysis_type("histogram").request_type)["breaks"]
    with pytest.raises(InvalidRequest, match="decimals with a point"):
        breaks.read(words)


@pytest.mark.parametrize("words", [["0,2.5,10"], ["0", "2.5", "10"], ["0, 2.5, 10"], ["[0,2.5, 10]"]], ids=str)
def test_commas_or_spaces_separate_numbers(words):
    times = fields_of(combined.analysis_type("kaplan_meier").request_type)["times"]
    assert list(map(float, times.read(words))) == [0, 2.5, 10]
