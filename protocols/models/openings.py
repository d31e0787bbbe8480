"""What the models open to the parties, and tell the sites."""

from protocols.disclosure.openings import CONCENTRATION, LEVERAGE, PARAMETER_RATIO, RANGES

_COUNT = {"pooled count": "The pooled number of people. In a Cox model, also of events."}
_IN_SECRET = RANGES | {
    "verdict: rare products": "Whether rare values overlap, so that some sum of products rests on a few people.",
    "verdict: column scales": "If rare values overlap: each column's spread, to a factor of two.",
    "verdict: collinearity": "If so: whether some columns are aliased, or nearly.",
    "aliased columns": "If they are: the relations between them, which hold for everyone.",
    "Newton's step": "If rare values overlap: each round's step and the fall in deviance that it promises.",
    "errors and tests": "If rare values overlap: the result's errors and tests, and the correlations in a tested term.",
}
_NOISE = {"verdict: noise": "In an approximate fit: how much the noise adds to each variance, to a factor of 1.4."}
MODEL = (CONCENTRATION | PARAMETER_RATIO | LEVERAGE | _COUNT | _NOISE | _IN_SECRET) | {
    "pooled moments": "The pooled sums of the columns and response, and unless rare values overlap, of products."
}
GLM = MODEL | {
    "score, information, deviance": (
        "Each round's pooled score, information and deviance, and so the fitted model. "
        "If rare values overlap, only the deviance and the information's trace."
    ),
    "dispersion, likelihood, robust variances": "The pooled sums behind the dispersion, likelihood and robust errors.",
}
LIKELIHOOD = MODEL | {
    "score, information, deviance": "Each round's pooled deviance, and the trace of its information.",
    "Newton's step": "Each round's step and the fall in deviance that it promises, and so the fitted model.",
    "errors and tests": "The result's errors and tests, and the correlations in a tested term.",
}
CURVES = RANGES | _COUNT
COX = MODEL | {
    "score, information, log likelihood": (
        "Each round's score, information and log likelihood, totalled over all times, and so the fitted model. "
        "If rare values overlap, only the log likelihood and the information's trace."
    )
}
TIES = {"tie sizes, shuffled": "How many ties of events there are of each size, but not when."}
RESIDUALS = {"products of residuals": "With robust errors: the pooled products of the score residuals."}

ROUNDS = "Which levels are empty, the pooled centring and scaling of the columns, and each round's coefficients."
SHOWN = "Which groups are small, and which values are shown."
