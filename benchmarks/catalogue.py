"""One made-up registry of any size, and a typical request to each analysis, with the same work in unprotected tools.

Record linkage, `gee` and imputation need other data, and have files of their own.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects

from benchmarks.support import UNLIMITED, deal_large
from tests.support.cohort import FLAG, category, number, with_life_table

POLICY = UNLIMITED | {"share_site_estimates": True}
NUMBERS = {
    "age": number(18, 100, 0),
    "bmi": number(10, 70, 1),
    "sbp": number(60, 260, 0),
    "cholesterol": number(0, 20, 2),
    "creatinine": number(0, 2000, 0),
    "crp": number(0, 1000),  # this and the next have no grid, and use all the digits of a float
    "years": number(0, 60),
}
CATEGORIES = {
    "sex": category("female", "male"),
    "stage": category("I", "II", "III", "IV"),
    "region": category("north", "east", "south", "west", "centre"),
    "smoking": category("never", "former", "current"),
    **dict.fromkeys(["diabetes", "hypertension", "statin", "stroke"], FLAG),
}
VARIABLES = NUMBERS | CATEGORIES | {"died": FLAG, "months": number(0, 120, 0), "year": number(2000, 2030, 0)}
VARIABLES |= {"lot": number(0, 1), "cause": category("alive", "disease", "other"), "diagnosis": {"type": "date"}}
MEASURES = ["age", "bmi", "sbp", "crp", "years"]
COVARIATES = ["age", "bmi", "sbp", "cholesterol", "diabetes", "hypertension"]
TERMS, FOLLOW_UP = " + ".join(COVARIATES), "Surv(months, died)"
QUARTILES, BREAKS = [0.25, 0.5, 0.75], [10, *range(19, 36), 70]
AGES, PERIODS = [50, 55, 60, 65, 70, 75, 80], [2015, 2020, 2025]


def write_registry(folder, rows, sites=3):
    rng = np.random.default_rng(1)
    columns = {name: rng.choice(each.get("levels", [0, 0, 0, 1]), rows) for name, each in CATEGORIES.items()}
    age = rng.normal(60, 11, rows).clip(18, 100).round()
    death = rng.exponential(200, rows) / np.exp(0.04 * (age - 60) + 0.4 * columns["diabetes"] - 0.2 * columns["statin"])
    leaving = rng.uniform(0, 240, rows).clip(max=120)
    columns |= {
        "age": age,
        "bmi": rng.normal(27, 4, rows).clip(10, 70).round(1),
        "sbp": rng.normal(135, 15, rows).clip(60, 260).round(),
        "cholesterol": rng.gamma(25, 0.2, rows).round(2),
        "creatinine": rng.lognormal(4.4, 0.3, rows).round(),
        "crp": rng.lognormal(1, 0.7, rows),
        "years": rng.gamma(3, 2, rows).clip(0, 60),
        "died": (death <= leaving) * 1,
        "months": np.ceil(np.minimum(death, leaving)).astype(int),
        "year": rng.integers(2005, 2021, rows),
        "lot": rng.random(rows),
    }
    columns["cause"] = np.where(columns["died"], rng.choice(["disease", "other"], rows), "alive")
    columns["diagnosis"] = np.char.add(columns["year"].astype(str), "-07-01")
    return with_life_table(deal_large(folder, columns, VARIABLES, sites))


_bounds = itertools.count(2)


def reworded(request):
    """The same people in new words. Unlike a repeat, this is checked against the history and entered in it."""
    if request["analysis"] == "quality":
        return request  # it takes no condition
    return request | {"where": f"lot < {next(_bounds)}"}


class Pooled:
    """The rows, ready for each Python library."""

    def __init__(self, study):
        levels = {name: pl.Enum(each["levels"]) for name, each in study.variables.items() if "levels" in each}
        parts = [pl.read_csv(file, schema_overrides=levels) for file in study.files]
        self.frame, self.ends = pl.concat(parts).rechunk(), np.cumsum([0, *map(len, parts)])
        self.x = sm.add_constant(self.frame.select(COVARIATES).to_numpy())

    def __getitem__(self, name):
        return self.frame[name].to_numpy()


def _summary(d):
    measures = (getattr(pl.col(MEASURES), name)().name.suffix(name) for name in ("count", "mean", "std"))
    return d.frame.group_by("stage").agg(*measures)


def _table(d):
    counts = d.frame.group_by("stage", "sex").len().pivot("sex", index="stage")
    return stats.chi2_contingency(counts.drop("stage").to_numpy())


def _t_test(d):
    first, second = d.frame.group_by("sex").agg(mean=pl.mean("sbp"), sd=pl.std("sbp"), n=pl.len()).drop("sex").rows()
    return stats.ttest_ind_from_stats(*first, *second, equal_var=False)


def _anova(d):
    return stats.f_oneway(*(each["sbp"].to_numpy() for each in d.frame.select("stage", "sbp").partition_by("stage")))


def _table_one(d):
    """Without the tests, which take no time once the sums are there."""
    numbers, rows = pl.col(list(NUMBERS)), d.frame.lazy()
    figures = [numbers.mean(), numbers.std(), numbers.null_count(), *(numbers.quantile(p, "linear") for p in QUARTILES)]
    figures = [each.name.suffix(f" {at}") for at, each in enumerate(figures)]
    counts = [rows.group_by(name, "died").len() for name in CATEGORIES]
    return pl.collect_all([rows.select(figures), rows.group_by("died").agg(figures), *counts])


def _logit(y, x):
    return sm.Logit(y, x).fit(disp=0)


def _propensity(d):
    treated = d["statin"]
    scores = _logit(treated, d.x).predict()
    weights = 1 / np.where(treated, scores, 1 - scores)
    balance = [(weights * arm) @ d.x / (weights @ arm) for arm in (treated, 1 - treated)]
    return balance, sm.WLS(d["crp"], sm.add_constant(treated), weights).fit(cov_type="HC0").bse


def _meta_analysis(d):
    fits = [_logit(d["died"][start:stop], d.x[start:stop]) for start, stop in itertools.pairwise(d.ends)]
    return combine_effects(*np.array([(fit.params[1], fit.bse[1] ** 2) for fit in fits]).T, method_re="dl").tau2


class Work(NamedTuple):
    request: dict
    in_r: str
    library: str | None = None
    in_python: Callable | None = None


_LOGISTIC = {"analysis": "glm", "formula": f"died ~ {TERMS}", "family": "binomial"}
_REGISTRY = {"age": "age", "entry": "diagnosis", "time_unit": "months"}
_R_MEASURES = f"d[c{tuple(MEASURES)}]"
WORK = {
    "summary": Work(
        {"analysis": "summary", "variables": MEASURES, "by": "stage"},
        f"lapply({_R_MEASURES}, function(x) lapply(split(x, d$stage), function(x) c(length(x), mean(x), sd(x))))",
        "Polars",
        _summary,
    ),
    "table": Work(
        {"analysis": "table", "rows": "stage", "columns": "sex"}, "chisq.test(table(d$stage, d$sex))", "Polars", _table
    ),
    "t_test": Work({"analysis": "t_test", "variable": "sbp", "by": "sex"}, "t.test(sbp ~ sex, d)", "Polars", _t_test),
    "anova": Work(
        {"analysis": "anova", "variable": "sbp", "by": "stage"},
        "oneway.test(sbp ~ stage, d, var.equal = TRUE)",
        "SciPy",
        _anova,
    ),
    "rank_test": Work(
        {"analysis": "rank_test", "variable": "age", "by": "stage"},
        "kruskal.test(age ~ stage, d)",
        "SciPy",
        lambda d: stats.kruskal(*(each["age"] for each in d.frame.select("stage", "age").partition_by("stage"))),
    ),
    "correlation": Work(
        {"analysis": "correlation", "variables": MEASURES},
        f"cor({_R_MEASURES})",
        "NumPy",
        lambda d: np.corrcoef([d[name] for name in MEASURES]),
    ),
    "rates": Work(
        {"analysis": "rates", "event": "died", "time": "years", "time_unit": "years", "by": "sex"}
        | {"age": "age", "age_bands": AGES, "entry": "year", "periods": PERIODS},
        f"pyears(Surv(years, died) ~ sex + tcut(age, c{(0, *AGES, 999)}) + tcut(year, c{(0, *PERIODS, 9999)}), d, "
        "scale = 1)",
    ),
    "histogram": Work(
        {"analysis": "histogram", "variable": "bmi", "breaks": BREAKS},
        f"hist(d$bmi, c{tuple(BREAKS)}, plot = FALSE)",
        "NumPy",
        lambda d: np.histogram(d["bmi"], BREAKS),
    ),
    "quantiles, on a grid": Work(
        {"analysis": "quantiles", "variable": "bmi"},
        "quantile(d$bmi, 1:3 / 4)",
        "NumPy",
        lambda d: np.quantile(d["bmi"], QUARTILES),
    ),
    "quantiles, any digits": Work(
        {"analysis": "quantiles", "variable": "crp"},
        "quantile(d$crp, 1:3 / 4)",
        "NumPy",
        lambda d: np.quantile(d["crp"], QUARTILES),
    ),
    "table_one": Work(
        {"analysis": "table_one", "variables": [*NUMBERS, *CATEGORIES], "by": "died"},
        f"lapply(d[c{tuple(NUMBERS)}], function(x) list(t.test(x ~ d$died), lapply(c(split(x, d$died), list(x)), "
        "function(x) c(mean(x), sd(x), quantile(x, 1:3 / 4), sum(is.na(x)))))); "
        f"lapply(d[c{tuple(CATEGORIES)}], function(x) chisq.test(table(x, d$died)))",
        "Polars",
        _table_one,
    ),
    "quality": Work({"analysis": "quality"}, "colSums(is.na(d))"),
    "glm, logistic": Work(
        _LOGISTIC, f"summary(glm(died ~ {TERMS}, binomial, d))", "statsmodels", lambda d: _logit(d["died"], d.x).bse
    ),
    "propensity": Work(
        {"analysis": "propensity", "treatment": f"statin ~ {TERMS}", "formula": "crp"},
        f"p <- fitted(glm(statin ~ {TERMS}, binomial, d)); w <- 1 / ifelse(d$statin == 1, p, 1 - p); "
        "sandwich::sandwich(lm(crp ~ statin, d, weights = w))",
        "statsmodels",
        _propensity,
    ),
    "meta_analysis": Work(
        _LOGISTIC | {"analysis": "meta_analysis", "term": "age", "method": "DL"},
        f"each <- sapply(split(d, d$site), function(d) coef(summary(glm(died ~ {TERMS}, binomial, d)))[2, 1:2]); "
        "metafor::rma(each[1, ], sei = each[2, ], method = 'DL')",
        "statsmodels",
        _meta_analysis,
    ),
    "kaplan_meier": Work(
        {"analysis": "kaplan_meier", "formula": f"{FOLLOW_UP} ~ statin"},
        f"summary(survfit({FOLLOW_UP} ~ statin, d), times = 5 * 1:23)",
    ),
    "log_rank": Work(
        {"analysis": "log_rank", "formula": f"{FOLLOW_UP} ~ statin"}, f"survdiff({FOLLOW_UP} ~ statin, d)"
    ),
    "cox": Work({"analysis": "cox", "formula": f"{FOLLOW_UP} ~ {TERMS}"}, f"coxph({FOLLOW_UP} ~ {TERMS}, d)"),
    "cox, predict and concordance": Work(
        {"analysis": "cox", "formula": f"{FOLLOW_UP} ~ age + sex", "predict": {"age": 70, "sex": "male"}}
        | {"times": [12, 60], "concordance": True},
        f"summary(survfit(coxph({FOLLOW_UP} ~ age + sex, d), data.frame(age = 70, sex = 'male')), times = c(12, 60))",
    ),
    # coxph() does not finish its robust errors for 1M rows in minutes, so R leaves them out.
    "propensity, survival": Work(
        {"analysis": "propensity", "treatment": f"statin ~ {TERMS}", "formula": FOLLOW_UP},
        f"p <- fitted(glm(statin ~ {TERMS}, binomial, d)); w <- 1 / ifelse(d$statin == 1, p, 1 - p); "
        f"coxph({FOLLOW_UP} ~ statin, d, weights = w, robust = FALSE)",
    ),
    # crr() takes time in the square of the rows, so R fits the cause-specific model, which is far quicker.
    "fine_gray, against coxph": Work(
        {"analysis": "fine_gray", "formula": f"Surv(months, cause) ~ {TERMS}"},
        f"coxph(Surv(months, cause == 'disease') ~ {TERMS}, d)",
    ),
    "cox, strata(site)": Work(
        {"analysis": "cox", "formula": f"{FOLLOW_UP} ~ {TERMS} + strata(site)"},
        f"coxph({FOLLOW_UP} ~ {TERMS} + strata(site), d)",
    ),
    "correlation, Spearman": Work(
        {"analysis": "correlation", "variables": ["age", "sbp"], "method": "spearman"},
        "cor(d$age, d$sbp, method = 'spearman')",
        "SciPy",
        lambda d: stats.spearmanr(d["age"], d["sbp"]),
    ),
    "glm, ordinal": Work(
        {"analysis": "glm", "formula": f"stage ~ {TERMS}", "family": "ordinal"},
        f"MASS::polr(stage ~ {TERMS}, d, Hess = TRUE)",
    ),
    "glm, multinomial": Work(
        {"analysis": "glm", "formula": f"cause ~ {TERMS}", "family": "multinomial"},
        f"nnet::multinom(cause ~ {TERMS}, d, Hess = TRUE, trace = FALSE)",
    ),
    "mixed": Work(
        {"analysis": "mixed", "formula": "sbp ~ age + bmi + (1 | site:region)"},
        "lme4::lmer(sbp ~ age + bmi + (1 | site:region), d)",
    ),
    "parametric_survival": Work(
        {"analysis": "parametric_survival", "formula": f"{FOLLOW_UP} ~ {TERMS}"}, f"survreg({FOLLOW_UP} ~ {TERMS}, d)"
    ),
    "cumulative_incidence": Work(
        {"analysis": "cumulative_incidence", "formula": "Surv(months, cause) ~ statin"},
        "cmprsk::cuminc(d$months, d$cause, d$statin, cencode = 'alive')",
    ),
    "net_survival, against coxph": Work(
        {"analysis": "net_survival", "formula": f"{FOLLOW_UP} ~ statin", **_REGISTRY},
        f"coxph({FOLLOW_UP} ~ {TERMS}, d)",
    ),
    "excess_hazard, against coxph": Work(
        {"analysis": "excess_hazard", "formula": f"{FOLLOW_UP} ~ diabetes + statin", "intervals": [0, 48, 120]}
        | _REGISTRY,
        f"coxph({FOLLOW_UP} ~ {TERMS}, d)",
    ),
}
