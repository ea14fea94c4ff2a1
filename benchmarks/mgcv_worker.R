# Fits mgcv models on request. Each line of input is: fitter, training file, test file, result file.
# The response is the column y. The result holds CPU seconds, each term's p-value and edf, and
# the predictions, re-centred on the median residual unless the fit is of a quantile.
suppressMessages(library(mgcv))

fit_quantile <- function(formula, rows, quantile_level) {
  invisible(capture.output(model <- qgam::qgam(formula, data = rows, qu = quantile_level)))
  model
}

fitters <- list(
  gam_scat = function(formula, rows) gam(formula, data = rows, family = scat(), select = TRUE, method = "REML"),
  bam_scat = function(formula, rows) bam(formula, data = rows, family = scat(), discrete = TRUE, select = TRUE),
  bam_gaussian = function(formula, rows) bam(formula, data = rows, discrete = TRUE, select = TRUE),
  gam_cyclic = function(formula, rows) {
    gam(y ~ s(x1, bs = "cc", k = 20), data = rows, knots = list(x1 = c(0, 1)), method = "REML")
  },
  qgam_0.1 = function(formula, rows) fit_quantile(formula, rows, 0.1),
  qgam_0.9 = function(formula, rows) fit_quantile(formula, rows, 0.9),
  bam_default = function(formula, rows) bam(formula, data = rows, discrete = TRUE)
)

format_term <- function(name, column) {
  distinct_count <- length(unique(column))
  if (is.factor(column) || distinct_count < 4) name else sprintf("s(%s, k = %d)", name, min(10, distinct_count))
}

read_rows <- function(path) read.csv(path, stringsAsFactors = TRUE, na.strings = "")

handle_request <- function(fitter, train_path, test_path, result_path) {
  train <- read_rows(train_path)
  covariates <- setdiff(names(train), "y")
  formula <- reformulate(mapply(format_term, covariates, train[covariates]), "y")
  seconds <- system.time(model <- suppressWarnings(fitters[[fitter]](formula, train)))
  model_summary <- suppressWarnings(summary(model))
  p_values <- c(model_summary$s.table[, "p-value"], model_summary$p.table[, 4])
  names(p_values) <- c(rownames(model_summary$s.table), rownames(model_summary$p.table))
  smooth <- sprintf("s(%s)", covariates)
  centre <- if (inherits(model, "qgam")) 0 else median(train$y - fitted(model))
  writeLines(c(
    seconds[["user.self"]] + seconds[["sys.self"]],
    paste(p_values[ifelse(smooth %in% names(p_values), smooth, covariates)], collapse = " "),
    paste(model_summary$edf[match(smooth, rownames(model_summary$s.table))], collapse = " "),
    paste(predict(model, read_rows(test_path)) + centre, collapse = " ")
  ), result_path)
}

requests <- file("stdin", "r")
while (length(request <- readLines(requests, 1))) {
  fields <- as.list(strsplit(request, "\t")[[1]])
  cat(tryCatch({do.call(handle_request, fields); "done"}, error = function(e) "failed"), "\n", sep = "")
  flush(stdout())
}
