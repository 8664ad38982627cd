# In each folder that has no answer yet: brms's Stan program for the model there, its data and its default priors.
suppressMessages(library(brms))

as_json <- function(x) {
  if (is.null(dim(x)) && length(x) == 1) return(sub("Inf", "Infinity", sprintf("%.17g", x)))
  entries <- if (length(dim(x)) > 1) apply(x, 1, function(row) as_json(as.array(row))) else sapply(x, as_json)
  paste0("[", paste(entries, collapse = ","), "]")
}

write_answer <- function() {
  data <- read.csv("data.csv")
  if (!is.null(data$y1)) data$y <- with(data, cbind(y1, y2, y3))
  fit <- eval(parse("call.R"))
  given <- Filter(is.numeric, unclass(standata(fit)))
  cat("{", paste0('"', names(given), '":', sapply(given, as_json), collapse = ","), "}", file = "data.json")
  write.csv(as.data.frame(fit$prior), "priors.csv")
  write.csv(as.data.frame(fit$ranef)[c("id", "group", "dpar", "resp", "nlpar", "coef")], "groups.csv")
  cat(fit$model, file = "model.stan")
}

for (folder in list.dirs(normalizePath(commandArgs(TRUE)[1]), recursive = FALSE)) {
  setwd(folder)
  if (!any(file.exists("model.stan", "error.txt"))) {
    tryCatch(suppressWarnings(write_answer()), error = function(e) cat(conditionMessage(e), file = "error.txt"))
  }
}
