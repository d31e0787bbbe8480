# Plots in base graphics, from the released values. Arguments such as `main` and `xlab` replace the defaults.

plot.smpc_result <- function(x, ...) {
  rows <- as.data.frame(x)
  chart <- attr(x, "chart")
  # A result that was saved without its chart is drawn from its tables.
  switch(chart$kind %||% x$analysis,
    curves = plot_curves(as_frame(chart$points), chart, ...),
    forest = plot_forest(as_frame(chart$lines), chart, ...),
    kaplan_meier = plot_curves(cbind(rows, value = rows$survival), list(xlab = "Time", ylab = "Survival"), ...),
    histogram = plot_bins(rows, x$variable, ...),
    glm = plot_effects(rows[rows$term != "(Intercept)" | nrow(rows) == 1, ], x$ratio_name, ...),
    cox = plot_effects(rows, "Hazard ratio", ...),
    propensity = plot_effects(x$effect, x$ratio_name, ...),
    meta_analysis = {
      columns <- setdiff(names(rows), c("site", "weight"))
      rows <- cbind(term = c(rows$site, "Combined"), rbind(rows[columns], coefficient_rows(x)[columns]))
      plot_effects(rows, x$ratio_name, ...)
    },
    summary = {
      labels <- ifelse(is.na(rows$group), rows$variable, paste0(rows$variable, ": ", rows$group))
      plot_intervals(labels, rows[c("mean", "conf_low", "conf_high")], list(xlab = "Mean"), ...)
    },
    table = plot_counts(as.table(x), ...),
    invalid("plot() does not draw ", x$analysis, ". Use smpc_save() with a .pdf or .png file, or as.data.frame().")
  )
  if (x$trimmed) {
    noise <- if (!is.na(x$noise)) sprintf(" (noise SD %.1f)", x$noise)
    note <- paste0("Approximate ", paste(x$approximate, collapse = " and "), noise, ". Exact ones need approval.")
    graphics::mtext(note, side = 3, line = 0.3, cex = 0.8)
  }
  invisible(x)
}

draw <- function(.function, .defaults, ...) do.call(.function, utils::modifyList(.defaults, list(...)))

colours <- function(count) rep_len(unname(grDevices::palette.colors(NULL, "Okabe-Ito"))[c(6, 7, 4, 8, 2, 3, 1)], count)

need_values <- function(values) {
  if (all(is.na(values))) invalid("Every value is hidden, so there is nothing to plot.")
}

# Each estimate holds until the next released time. The numbers at risk go into the lower margin.
plot_curves <- function(.rows, .chart, ..., col = NULL) {
  need_values(.rows$value)
  curves <- split(.rows, factor(.rows$group, unique(.rows$group), exclude = NULL))
  col <- rep_len(col %||% colours(length(curves)), length(curves))
  at_risk <- lapply(.chart$at_risk, as_column)
  times <- unlist(.chart$times)
  margins <- graphics::par("mar")
  if (length(at_risk)) {
    widest <- max(graphics::strwidth(names(at_risk), "inches")) / graphics::par("csi")
    margins[1:2] <- c(6 + length(at_risk), max(margins[2], min(widest, 12) + 2))
  }
  before <- graphics::par(mar = margins)
  on.exit(graphics::par(before))
  top <- max(.chart$start %||% 1, .rows$value, .rows$conf_high, na.rm = TRUE)
  frame <- list(x = range(0, .rows$time), y = c(0, top), type = "n", xlab = .chart$xlab, ylab = .chart$ylab)
  draw(graphics::plot, c(frame, las = 1, bty = "l", xaxt = if (length(times) > 2) "n" else "s"), ...)
  if (length(times) > 2) graphics::axis(1, times)
  for (at in seq_along(curves)) {
    shown <- curves[[at]][!is.na(curves[[at]]$value), ]
    ends <- c(shown$time[-1], shown$time[nrow(shown)])
    shade <- grDevices::adjustcolor(col[at], 0.18)
    if (nrow(shown)) graphics::rect(shown$time, shown$conf_low, ends, shown$conf_high, col = shade, border = NA)
    graphics::lines(shown$time, shown$value, type = "s", col = col[at], lwd = 2)
  }
  if (length(at_risk)) graphics::mtext("Number at risk", 1, 4, adj = 0, font = 2)
  for (at in seq_along(at_risk)) {
    close <- ifelse(unlist(.chart$about[[at]]) %in% TRUE, "~", "")
    graphics::mtext(ifelse(is.na(at_risk[[at]]), "*", paste0(close, at_risk[[at]])), 1, 4 + at, at = times)
    left <- graphics::par("usr")[1] - graphics::strwidth("00")
    graphics::mtext(names(at_risk)[at], 1, 4 + at, at = left, adj = 1, col = col[at])
  }
  graphics::mtext(.chart$test %||% "", 3, -1, adj = 1)
  corner <- if (identical(as.numeric(.chart$start), 0)) "topleft" else "bottomleft"
  if (length(curves) > 1) {
    graphics::legend(corner, legend = names(curves), title = .chart$legend_title, col = col, lwd = 2, bty = "n")
  }
}

plot_forest <- function(.lines, .chart, ...) {
  labels <- paste0(.lines$label, ifelse(.lines$note == "", "", paste0(" (", .lines$note, ")")))
  labels <- paste0(ifelse(.lines$indented, "    ", ""), labels)
  axis <- list(xlab = .chart$xlab, log = if (.chart$ratios) "x" else "")
  plot_intervals(labels, .lines[c("value", "low", "high")], axis, ..., null = .chart$reference)
}

plot_bins <- function(bins, variable, ..., col = "grey85") {
  need_values(bins$density)
  frame <- list(x = range(bins$low, bins$high, finite = TRUE), y = range(0, bins$density, na.rm = TRUE), type = "n")
  draw(graphics::plot, c(frame, xlab = variable, ylab = "Density", bty = "l"), ...)
  graphics::rect(bins$low, 0, bins$high, bins$density, col = col)
}

# A hidden cell is marked, so that it is not taken for an empty one.
plot_counts <- function(counts, ...) {
  need_values(counts)
  is_two_way <- length(dim(counts)) == 2
  heights <- if (is_two_way) t(counts) else counts
  bars <- list(height = heights, beside = TRUE, xlab = names(dimnames(counts))[1], ylab = "Count", border = NA)
  bars$col <- colours(if (is_two_way) nrow(heights) else 1)
  bars$ylim <- c(0, 1.1 * max(heights, na.rm = TRUE))
  bars$legend.text <- is_two_way
  bars$args.legend <- list(title = names(dimnames(counts))[2], bty = "n")
  middles <- draw(graphics::barplot, bars, ...)
  if (anyNA(heights)) graphics::text(middles[is.na(heights)], 0, " hidden", srt = 90, adj = c(0, 0.5))
}

plot_effects <- function(rows, ratio_name, ...) {
  if (is.na(ratio_name)) {
    plot_intervals(rows$term, rows[c("estimate", "conf_low", "conf_high")], list(xlab = "Estimate"), ..., null = 0)
  } else {
    axis <- list(xlab = ratio_name, log = "x")
    plot_intervals(rows$term, rows[c("ratio", "ratio_low", "ratio_high")], axis, ..., null = 1)
  }
}

# `values` has the estimates, then the lower ends, then the upper ends.
plot_intervals <- function(.labels, .values, .axis, ..., null = NULL, col = colours(1)) {
  need_values(.values[[1]])
  heights <- rev(seq_along(.labels))
  margins <- graphics::par("mai")
  margins[2] <- min(max(graphics::strwidth(.labels, "inches")) + 0.4, graphics::par("fin")[1] / 2)
  before <- graphics::par(mai = margins)
  on.exit(graphics::par(before))
  frame <- list(x = range(unlist(.values), null, finite = TRUE), y = c(0.5, length(.labels) + 0.5), type = "n")
  draw(graphics::plot, c(frame, .axis, ylab = "", yaxt = "n", bty = "n"), ...)
  graphics::mtext(.labels, 2, margins[2] / graphics::par("csi") - 1, at = heights, las = 1, adj = 0)
  graphics::abline(v = null, lty = 2, col = "grey50")
  graphics::segments(.values[[2]], heights, .values[[3]], heights, col = col, lwd = 2)
  graphics::points(.values[[1]], heights, pch = 15, col = col)
}
