# Fits a mixed model to each draw. The arguments are a CSV file, a formula, and the columns that are factors.
# Prints CSV rows of kind, name, value: CPU seconds, estimates, standard errors, and the standard
# deviations of the random effects and the residuals.
suppressMessages(library(lme4))

arguments <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(arguments[1])
for (name in arguments[-(1:2)]) rows[[name]] <- factor(rows[[name]])

for (table in split(rows, rows$draw)) {
  seconds <- system.time(model <- suppressMessages(lmer(as.formula(arguments[2]), table)))
  fixed <- coef(summary(model))
  components <- subset(as.data.frame(VarCorr(model)), is.na(var2))
  write.table(sep = ",", row.names = FALSE, col.names = FALSE, rbind(
    data.frame(kind = "seconds", name = "", value = seconds[["user.self"]] + seconds[["sys.self"]]),
    data.frame(kind = "estimate", name = rownames(fixed), value = fixed[, 1]),
    data.frame(kind = "std_error", name = rownames(fixed), value = fixed[, 2]),
    data.frame(kind = "std_dev", name = paste(components$grp, components$var1), value = components$sdcor)
  ))
}
