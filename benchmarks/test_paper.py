"""A whole made-up paper as one study, beside R on the pooled rows: 57 requests on 1,384 people at four unequal sites.

The consortium is new, so every request is a new release under the default policy, and each is checked against all the
earlier ones. Neither side's start, nor its loading of the rows, is timed.
"""

import numpy as np
import pytest

import smpc
from benchmarks.catalogue import write_registry
from tests.support import cohort

WORK = "A paper of 57 requests on 1,384 people"
SITES, ELIGIBLE = (690, 340, 210, 144), "year >= 2007 & age >= 40"
DEATH, DISEASE, OTHER = (f"Surv(months, {each})" for each in ("died", "cause == 'disease'", "cause == 'other'"))
BANDS, OBESE = "cut(age, c(39, 54, 64, 74, 100))", "I(bmi >= 30)"
BASIC, FULL = "age + sex + bmi", "age + sex + bmi + cholesterol + log(creatinine)"
WITHIN = " + strata(site)"


def among(*conditions):
    where = " & ".join(filter(None, conditions))
    return ({"where": where}, f"subset(d, {where})") if where else ({}, "d")


def table(rows, where):
    fields, data = among(where)
    return {"analysis": "table", "rows": rows} | fields, f"with({data}, table({rows}))"


def table_one(variables, by, also=""):
    fields, data = among(ELIGIBLE, also)
    describe = (
        "function(v) if (is.numeric(v)) list(tapply(v, g, summary), tapply(v, g, sd, na.rm = TRUE), t.test(v ~ g)) "
        "else suppressWarnings(chisq.test(table(v, g)))"
    )
    code = f"with({data}, {{ g <- {by}; lapply(list({', '.join(variables)}), {describe}) }})"
    return {"analysis": "table_one", "variables": variables, "by": by} | fields, code


def curve(formula, *times):
    fields, data = among(ELIGIBLE)
    code = f"summary(survfit({formula}, {data}){f', times = c{times}' * bool(times)})"
    return {"analysis": "kaplan_meier", "formula": formula} | fields | ({"times": list(times)} if times else {}), code


def log_rank(formula):
    fields, data = among(ELIGIBLE)
    return {"analysis": "log_rank", "formula": formula} | fields, f"survdiff({formula}, {data})"


def cox(formula, also="", *, checked=False, eligible=ELIGIBLE):
    fields, data = among(eligible, also)
    request = {"analysis": "cox", "formula": formula, "test_proportional_hazards": checked} | fields
    return (
        request,
        f"fit <- coxph({formula}, {data}, x = {str(checked).upper()}); summary(fit)" + "; cox.zph(fit)" * checked,
    )


PAPER = [
    ({"analysis": "quality"}, "summary(d)"),
    table("sex", ""),
    table("year >= 2007", ""),
    table("age >= 40", "year >= 2007"),
    *(table(rows, ELIGIBLE) for rows in ("is.na(cholesterol)", "died", "cause")),
    table_one(["age", BANDS, "bmi", "cholesterol", "creatinine", "smoking"], "sex"),
    table_one(["age", "sex", "cholesterol", "creatinine", "sbp >= 140"], "bmi >= 30"),
    table_one(["age", "sex", "bmi", "cholesterol", "creatinine"], "diabetes"),
    ({"analysis": "histogram", "variable": "bmi", "where": ELIGIBLE}, f"hist({among(ELIGIBLE)[1]}$bmi, plot = FALSE)"),
    curve("Surv(months, died == 0) ~ 1"),
    curve(f"{DEATH} ~ 1"),
    curve(f"{DEATH} ~ 1", 12, 60, 96),
    curve(f"{DEATH} ~ sex"),
    *(
        curve(formula, 12, 36, 60, 96)
        for formula in (f"{DEATH} ~ {BANDS}", f"{DEATH} ~ {OBESE}", f"{DISEASE} ~ {OBESE}")
    ),
    *map(log_rank, (f"{DEATH} ~ sex", f"{DEATH} ~ {BANDS}", f"{DISEASE} ~ {OBESE}")),
    *(cox(f"{DEATH} ~ {term}") for term in ("age", "sex", "bmi", "cholesterol", "creatinine", "year")),
    *(
        cox(f"{outcome} ~ {terms}", checked=outcome != OTHER)
        for terms in (FULL, BASIC)
        for outcome in (DEATH, DISEASE, OTHER)
    ),
    cox(f"{DEATH} ~ {FULL}{WITHIN}"),
    *(cox(f"{DISEASE} ~ age + bmi", f"sex == '{sex}'") for sex in ("female", "male")),
    *(
        cox(f"{DISEASE} ~ age + {terms}{WITHIN}")
        for terms in ("sex * bmi", f"sex + {OBESE}", "sex + I(bmi >= 25)", "sex + cut(bmi, c(0, 25, 30, 70))", "statin")
    ),
    cox(f"{DEATH} ~ sex + bmi + strata({BANDS})"),
    cox(f"{DEATH} ~ {BASIC}{WITHIN}", eligible=""),
    *(cox(f"{DEATH} ~ {BASIC}{WITHIN}", also) for also in ("months > 12", "creatinine <= 120")),
    (
        {"analysis": "rates", "event": "died", "time": "months", "by": "sex", "where": ELIGIBLE},
        f"pyears({DEATH} ~ sex, {among(ELIGIBLE)[1]}, scale = 12)",
    ),
    curve(f"{DEATH} ~ cut(year, c(2006, 2011, 2016, 2020), dig.lab = 4)", 36, 60),
    curve(f"{DEATH} ~ sex", 24, 36, 60),
    curve(f"{DEATH} ~ I(cholesterol >= 6)", 36, 60, 96),
    table_one(["age", "bmi", "cholesterol", "creatinine"], "sex", "!is.na(cholesterol) & !is.na(creatinine)"),
    *(cox(f"{DISEASE} ~ {term}{WITHIN}") for term in ("cholesterol", "log(creatinine)")),
    *(
        cox(f"{DISEASE} ~ {BASIC}{WITHIN}", also)
        for also in ("year >= 2012", "age < 80", "age < 65", "age >= 65", "diabetes == 0")
    ),
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    registry = write_registry(tmp_path_factory.mktemp("registry"), sum(SITES))
    frame, rng = registry.pooled.assign(site=cohort.sites(*SITES)), np.random.default_rng(3)
    for name, lacking in (("cholesterol", 15), ("creatinine", 30)):
        frame[name] = frame[name].mask(rng.permutation(len(frame)) < lacking)
    variables = registry.variables | {"months": registry.variables["months"] | {"unit": "months"}}
    return cohort.deal(tmp_path_factory.mktemp("paper"), frame, variables)


@pytest.mark.parametrize("approved", [False, True], ids=["checked", "approved"])
def test_smpc(race, report, study, approved):
    requests = [request for request, _ in PAPER]
    with smpc.local(study.files, study.codebook) as consortium:
        if approved:
            consortium.approve(requests)
        results = race(
            WORK, "smpc" + ", approved" * approved, lambda: consortium.run_study(requests), rounds=1, warmup=0
        )
    assert (len(results), results.errors) == (57, {})
    if not approved:
        report(f"{WORK}: {sum('estimates' not in each.approximate for each in results.values())} have exact estimates")


def test_r(race, r, study):
    r("library(survival)")
    r.load(study.files, study.variables)
    race(WORK, "R", lambda: r("; ".join(code for _, code in PAPER)))
