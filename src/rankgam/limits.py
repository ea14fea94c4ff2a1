"""Limits on the size of inputs. Larger inputs are rejected before any expensive computation."""

MAX_COLUMNS = 50_000  # more than any gene expression array has
MAX_LEVELS = 200_000  # levels of one factor
MAX_CONTRASTS = 2_000  # levels of a factor in an interaction or under SCAD, where the cost is cubic
MAX_COEFFICIENTS = 10_000  # in the working set of a fit, without the random effects
MAX_GROUP_EFFECTS = 1_000_000  # random intercepts and slopes, summed over all groupings
MAX_GROUP_PRODUCTS = 500_000_000  # the number of random effects times that of coefficients
MAX_GROUPINGS = 30  # the cost per row is quadratic in the number of groupings
MAX_NESTING = 3  # columns of one grouping: a float64 must hold the product of their level counts
MAX_INTERACTION_CELLS = 40_000  # the product of the level or interval counts of the two margins
MAX_FORCED_INTERACTIONS = 100
MAX_KNOTS = 100  # the published rule n^(1/5) reaches this at ten billion rows
MAX_FORMULA_LENGTH = 100_000  # characters, enough to name a few thousand columns
MAX_MODEL_BYTES = 500_000_000
MAX_MAGNITUDE = 1e100  # of any input value, so that sums of squares stay finite
MAX_RESAMPLES = 100_000
MAX_THREADS = 1024
# In a large table, more clusters are merged by hash into this many. Unions of independent clusters
# are independent, and this many give a standard error with a relative error of about 1.5%.
MAX_CLUSTERS = 2048
MIN_QUANTILE_LEVEL = 0.001  # a quantile level must be at least this far from 0 and from 1
MAX_QUANTILES = 1000
# A dropped factor with no more levels than there are months is a set of categories, whose contrasts
# `Model.contrast` still reports. A factor with more may identify people.
MAX_CATEGORY_LEVELS = 12
