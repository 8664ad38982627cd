# Writes smooth_basis.csv: mgcv's thin plate for s(x, k = 7) as a mixed model, on 40 uneven values of x.
x <- round(qbeta(ppoints(40), 1.5, 2.5), 3)
smooth <- mgcv::smoothCon(mgcv::s(x, k = 7), data.frame(x), absorb.cons = TRUE, diagonal.penalty = TRUE)[[1]]
mixed <- mgcv::smooth2random(smooth, names(smooth), type = 2)
basis <- data.frame(x, line = mixed$Xf[, 1], wiggle = unname(mixed$rand[[1]]))
write.csv(signif(basis, 7), "experiments/calibration/smooth_basis.csv", row.names = FALSE)
