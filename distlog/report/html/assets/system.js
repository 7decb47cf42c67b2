// The ranks' samples of their machines, by the time since the first.

function samplePlot(plot, marks, { began, span }) {
  const [seconds, ticksuffix] = span > 3 * 3600 ? [3600, " h"] : span > 180 ? [60, " min"] : [1, " s"];
  const place = (time) => (time - began) / seconds;
  const shown = within(plot.times.map(place), zoom.times);
  const x = picked(plot.times, shown).map(place);
  const singles = plot.lines.map(({ times, values }, index) => {
    const near = within(times.map(place), zoom.times);
    const trace = line(picked(times, near).map(place), picked(values, near), colour("alarm"));
    return { ...trace, line: { ...trace.line, width: 1.25, dash: ["solid", "dash", "dot"][index] }, hoverinfo: "skip" };
  });
  const traces = [
    band(x, picked(plot.low.values, shown), picked(plot.high.values, shown)),
    ...singles,
    line(x, picked(plot.medians, shown), colour("line")),
  ];
  const times = axis({ range: zoom.times ?? padded(0, span / seconds), fixedrange: false, showgrid: false, nticks: 5, tickangle: 0, ticksuffix });
  const prefixes = plot.unit.startsWith("B") ? { exponentformat: "SI", minexponent: 1 } : {};
  const marked = marks.filter((mark) => mark.time !== null).map((mark) => place(mark.time));
  const layout = curveLayout(times, { ticksuffix: plot.unit === "MHz" ? " MHz" : plot.unit, rangemode: "tozero", ...prefixes }, marked);
  return { traces, layout, describe: ({ pointIndex }) => describeSample(plot, shown[pointIndex]) };
}

function describeSample(plot, at) {
  const end = (name, { values, ranks }) => `${name}: ${amount(values[at], plot.unit)} on rank ${ranks[at]}`;
  return [
    `${plot.title}: ${amount(plot.medians[at], plot.unit)}`,
    ...(plot.low.values[at] < plot.high.values[at] ? [end("highest", plot.high), end("lowest", plot.low)] : []),
    `${new Date(plot.times[at] * 1e3).toLocaleString()}, step ${count(plot.steps[at])}`,
  ];
}

function addSamples({ samples, marks }) {
  const times = samples.flatMap((plot) => [plot, ...plot.lines].flatMap((one) => one.times));
  const began = quantile(times, 0);
  const clock = { began, span: largest(times) - began };
  for (const plot of samples) {
    addChart(document.querySelector(`#${plot.id} .plot`), () => samplePlot(plot, marks, clock), { xaxis: "times" });
  }
}
