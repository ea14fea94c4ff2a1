# Fits one mixed model, and prints a contrast of its fixed effects and the standard error.
# The arguments are a CSV file, a call of lme, nlme or lmer without its data, and the grouping columns.
# The file's column `role` is "train" in the rows to fit. The contrast is the mean prediction of the
# "end" rows minus that of the "start" rows, with all random effects at zero.
library(nlme)

arguments <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(arguments[1], stringsAsFactors = TRUE)
for (name in arguments[-(1:2)]) rows[[name]] <- factor(rows[[name]])

model_call <- str2lang(arguments[2])
model_call$data <- rows[rows$role == "train", ]
model <- eval(model_call)
fixed_formula <- formula(model, fixed.only = TRUE)

compute_contrast <- function(coefficients) {
  predictions <- if (inherits(model, "nlme")) {
    eval(fixed_formula[[3]], c(rows, as.list(coefficients)))
  } else {
    model.matrix(fixed_formula, rows)[, names(coefficients)] %*% coefficients
  }
  mean(predictions[rows$role == "end"]) - mean(predictions[rows$role == "start"])
}

# The delta method, which is exact for a linear model.
coefficients <- fixef(model)
contrast <- numericDeriv(quote(compute_contrast(coefficients)), "coefficients", central = TRUE)
gradient <- attr(contrast, "gradient")
cat(contrast, sqrt(gradient %*% as.matrix(vcov(model)) %*% t(gradient)), "\n")
