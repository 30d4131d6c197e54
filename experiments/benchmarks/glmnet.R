# Reads X, y and lambda from a file of doubles; overwrites it with the seconds and coefficients.
suppressMessages(library(glmnet))
args <- commandArgs(trailingOnly = TRUE)
sizes <- as.numeric(args[3:5])
input <- file(args[1], "rb")
X <- matrix(readBin(input, "double", sizes[1] * sizes[2]), sizes[1])
y <- readBin(input, "double", sizes[1])
lambda <- readBin(input, "double", sizes[3])
close(input)
glmnet.control(fdev = 0, devmax = 1, pmin = 1e-15, mxitnr = 100)  # no early end to the path
seconds <- system.time(
  fit <- glmnet(X, y, family = args[2], alpha = 0, lambda = lambda, standardize = FALSE,
                thresh = as.numeric(args[6]), maxit = 1e8)
)[["elapsed"]]
writeBin(c(seconds, as.matrix(fit$beta)), args[1])
