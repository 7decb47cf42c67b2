// The step time, and a heat map for each phase. A "row" is a rank's index, and a "column" a stretch of steps.

// The fewest pixels for a cell. More data than that is pooled here, never by the screen, which would drop some.
const [CELL_WIDTH, CELL_HEIGHT] = [2.5, 4];
const MARGIN = { l: 52, r: 12 };
const MAX_MARKS = 12;

const pooling = () => document.querySelector("[name=pooling]:checked").value;

function rankTitle(timeline, row) {
  const stage = timeline.stages[row] === null ? "" : `stage ${timeline.stages[row]}`;
  const about = [timeline.hosts[row], stage].filter(Boolean).join(", ");
  return `rank ${timeline.ranks[row]}${about && ` (${about})`}`;
}

function stepRange({ timeline, marks }) {
  const steps = [timeline.first[0], timeline.last.at(-1), ...marks.map((mark) => mark.step)];
  return zoom.steps ?? [Math.min(...steps) - 0.5, Math.max(...steps) + 0.5];
}

function columnsIn(timeline, [from, to]) {
  const inside = (column) => timeline.last[column] + 0.5 > from && timeline.first[column] - 0.5 < to;
  return range(0, timeline.first.length).filter(inside);
}

function visibleRows(timeline) {
  const [from, to] = (zoom.rows ?? [0, Infinity]).map((end) => clamp(Math.round(end), 0, timeline.ranks.length - 1));
  return range(from, to + 1);
}

// Groups of rows or columns that are each at least `least` wide, the last one too. `edge` is where one begins.
function pooled(indices, least, edge = (index) => index, end = indices.at(-1) + 1) {
  const groups = [];
  for (const index of indices) {
    const group = groups.at(-1);
    if (group && Math.min(edge(index) - edge(group[0]), end - edge(index)) < least) group.push(index);
    else groups.push([index]);
  }
  return groups;
}

function pooledColumns(timeline, [from, to], pixels) {
  const columns = columnsIn(timeline, [from, to]);
  const edge = (column) => Math.max(timeline.first[column] - 0.5, from);
  return pooled(columns, ((to - from) * CELL_WIDTH) / pixels, edge, Math.min(timeline.last[columns.at(-1)] + 0.5, to));
}

// For each row, the lower quartile of its stage: a fault is then unusual even if it fills most of the run.
function usualTimes(timeline, times) {
  const byStage = new Map([...new Set(timeline.stages)].map((stage) => [stage, []]));
  times.forEach((cells, row) => byStage.get(timeline.stages[row]).push(...cells.filter((time) => time >= 0)));
  const usual = new Map([...byStage].map(([stage, known]) => [stage, quantile(known, 0.25) ?? 0]));
  return timeline.stages.map((stage) => usual.get(stage));
}

// One scale for all phases, so that they compare. It ends at the worst lasting delay, and spikes go beyond it.
function fullScale({ timeline, marks }) {
  const lasting = timeline.phases
    .filter((phase) => phase.name !== "wait")
    .flatMap((phase) => phase.mean.map((cells, row) => quantile(cells.slice(1), 0.9) - phase.usual[row] || 0));
  // In a healthy job the worst is only noise, which should stay pale.
  const least = timeline.step / (marks.some((mark) => mark.lasting) ? 10 : 3);
  const seconds = Math.max(largest(lasting) * timeline.unit, least);
  return Number(seconds.toPrecision(2)) / timeline.unit;
}

// The worst row of a block, by its slowest step or by its mean.
function worstCell(phase, rows, columns, byPeak) {
  const times = (byPeak && phase.peak) || phase.mean;
  let worst = null;
  for (const row of rows) {
    let [time, column, total, known] = [-1, 0, 0, 0];
    for (const one of columns) {
      if (times[row][one] > time) [time, column] = [times[row][one], one];
      if (times[row][one] >= 0) [total, known] = [total + times[row][one], known + 1];
    }
    if (!byPeak) time = total / known;
    const extra = time - phase.usual[row];
    if (known && !(worst?.extra >= extra)) worst = { row, time, extra, columns: byPeak ? [column] : columns };
  }
  return worst;
}

// The worst of many steps is above the usual by chance alone. So much is left uncoloured, within bounds.
function chance(timeline, phase, cells) {
  const extras = cells.flat().filter(Boolean).map((cell) => cell.extra);
  const most = Math.min(0.15 * largest(phase.usual), timeline.scale / 2);
  return clamp(quantile(extras, 0.25) ?? 0, 0, most);
}

function describeCell(timeline, phase, cell, rows, byPeak) {
  if (!cell) return ["No finished step"];
  const [first, last] = [timeline.first[cell.columns[0]], timeline.last[cell.columns.at(-1)]];
  const how = first === last ? "" : byPeak ? "slowest of " : "mean of ";
  return [
    rankTitle(timeline, cell.row),
    `${duration(cell.time * timeline.unit)} in ${phase.name}, usually ${duration(phase.usual[cell.row] * timeline.unit)}`,
    how + stepsFrom(first, last),
    rows.length > 1 && `the worst of ranks ${timeline.ranks[rows[0]]}–${timeline.ranks[rows.at(-1)]}`,
  ];
}

// Ticks at the rows that findings name, and then at round ones wherever there is room.
function rankTicks(timeline, rows, named, pixels, room) {
  const apart = (room * rows.length) / pixels;
  const every = 2 ** Math.max(Math.ceil(Math.log2(apart * (apart > 1 ? 2 : 1))), 0);
  const tickvals = [];
  for (const row of [...named.filter((one) => rows.includes(one)), ...rows.filter((one) => one % every === 0)]) {
    if (tickvals.every((other) => Math.abs(other - row) >= apart)) tickvals.push(row);
  }
  const text = (row) => `rank ${timeline.ranks[row]}`;
  const loud = (row) => `<b><span style="color:${colour("alarm")}">${text(row)}</span></b>`;
  return { tickvals, ticktext: tickvals.map((row) => (named.includes(row) ? loud(row) : text(row))) };
}

// A frame around each run of neighbouring rows that a finding names, clear of the cells that show it.
function frames(data, mark, groups) {
  const hit = groups.map((rows) => !mark.ranks.length || rows.some((row) => mark.rows.has(row)));
  const starts = range(0, hit.length).filter((at) => hit[at] && !hit[at - 1]);
  const pad = groups.length > 16 ? 0.6 * groups[0].length : 0;
  const [from, to] = stepRange(data);
  const end = mark.lasting ? (mark.until ?? data.timeline.last.at(-1) + 1) - 0.5 : mark.step + 0.5;
  return starts.map((start) => ({
    type: "rect",
    x0: Math.min(mark.step - 0.5, end - (to - from) / 200),
    x1: end,
    y0: groups[start][0] - 0.5 - pad,
    y1: groups[[...hit, false].indexOf(false, start) - 1].at(-1) + 0.5 + pad,
    line: { color: colour("ink"), width: 1.5 },
    fillcolor: mark.lasting ? "transparent" : colour("work-2"),
  }));
}

function mapLayout(data, phase, down, height) {
  const { timeline } = data;
  const [rows, marks] = [down.flat(), data.marks.slice(0, MAX_MARKS)];
  const own = marks.filter((mark) => mark.phase === phase.name);
  const named = own.flatMap((mark) => [...mark.rows].slice(0, 64));
  const isLast = phase === timeline.phases.at(-1);
  const margin = { ...MARGIN, t: 5, b: isLast ? 22 : 5, pad: 4 };
  const between = rows.length > 16 ? [] : rows.slice(1).map((row) => row - 0.5);
  const rule = { type: "line", xref: "paper", x0: 0, x1: 1, line: { color: colour("card"), width: 1 } };
  return {
    height: height + margin.t + margin.b,
    margin,
    xaxis: stepAxis(stepRange(data), { showticklabels: isLast }),
    yaxis: axis({
      range: [rows.at(-1) + 0.5, rows[0] - 0.5],
      fixedrange: timeline.ranks.length <= 8,
      showgrid: false,
      ticklabeloverflow: "allow",
      ...rankTicks(timeline, rows, named, height, 11),
    }),
    shapes: [
      ...between.map((y) => ({ ...rule, y0: y, y1: y })),
      ...marks.map((mark) => upright(mark.step - 0.5)),
      ...own.flatMap((mark) => frames(data, mark, down)),
    ],
  };
}

function heatMap(data, phase, width) {
  const { timeline } = data;
  const [rows, byPeak] = [visibleRows(timeline), pooling() === "peak"];
  const height = clamp(12 * timeline.ranks.length + 8, 30, 120);
  const across = pooledColumns(timeline, stepRange(data), width - MARGIN.l - MARGIN.r);
  const down = pooled(rows, (rows.length * CELL_HEIGHT) / height);
  const cells = down.map((group) => across.map((columns) => worstCell(phase, group, columns, byPeak)));
  const hue = phase.name === "wait" ? "wait" : "work";
  const map = {
    type: "heatmap",
    x: [...across.map(([column]) => timeline.first[column] - 0.5), timeline.last[across.at(-1)?.at(-1)] + 0.5],
    y: [...down.map(([row]) => row - 0.5), rows.at(-1) + 0.5],
    z: cells.map((line) => line.map((cell) => cell && cell.extra)),
    zmin: byPeak ? chance(timeline, phase, cells) : 0,
    zmax: timeline.scale,
    colorscale: [[0, colour("cold")], [0.5, colour(`${hue}-1`)], [1, colour(`${hue}-2`)]],
    showscale: false,
  };
  const describe = ({ pointIndex: [y, x] }) => describeCell(timeline, phase, cells[y][x], down[y], byPeak);
  return { traces: across.length ? [map] : [], layout: mapLayout(data, phase, down, height), describe };
}

// The mean over the ranks that finished each stretch.
function stepTimes(timeline) {
  return timeline.first.map((_, column) => {
    const walls = timeline.ranks.map((_, row) => sum(timeline.phases.map((phase) => phase.mean[row][column])));
    const known = walls.filter((wall) => wall >= 0);
    return known.length ? (sum(known) / known.length) * timeline.unit : null;
  });
}

// Findings that begin close together share a flag.
function flags(marks, [from, to], width) {
  const groups = [];
  for (const [index, mark] of marks.entries()) {
    const near = groups.find((group) => (Math.abs(group.step - mark.step) / (to - from)) * width < 100);
    if (near) near.numbers.push(index + 1);
    else if (mark.step >= from && mark.step <= to) groups.push({ ...mark, numbers: [index + 1] });
  }
  return groups.map(({ step, numbers, kind }) => ({
    x: step - 0.5,
    xanchor: step - from > 0.88 * (to - from) ? "right" : "left",
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    text: numbers.length > 1 ? `<b> findings ${numbers.join(", ")} </b>` : `<b> ${numbers[0]} · ${label(kind.replace("_", " "))} </b>`,
    font: { color: colour("card") },
    bgcolor: colour("alarm"),
    borderpad: 1,
    showarrow: false,
  }));
}

function stepTime(data, width) {
  const { timeline } = data;
  const [steps, marks] = [stepRange(data), data.marks.slice(0, MAX_MARKS)];
  const columns = columnsIn(timeline, steps);
  const x = columns.map((column) => (timeline.first[column] + timeline.last[column]) / 2);
  const means = columns.map((column) => timeline.walls[column]);
  const peaks = columns.map((column, at) => (timeline.thinned ? Math.max(timeline.longest[column], means[at]) : means[at]));
  // The first step holds start-up, and may run off the top.
  const startUp = columns.length > 1 && timeline.last[columns[0]] === timeline.first[0];
  const [top, bottom] = [largest(peaks.slice(Number(startUp))), quantile(means.filter(Boolean), 0)];
  const logarithmic = top > 8 * quantile(means, 0.5);
  const [factor, ticksuffix] = logarithmic || top >= 2 ? [1, " s"] : [1e3, " ms"];
  const ticks = logarithmic ? logTicks(bottom / 2, top * 1.5) : { range: [0, Math.max(top * factor * 1.1, 1e-3)] };
  const line = (values, color) => ({
    x,
    y: values.map((value) => value && value * factor),
    mode: x.length > 40 ? "lines" : "lines+markers",
    line: { color, width: 1.25 },
    marker: { size: 4 },
  });
  const layout = {
    height: 104,
    margin: { l: MARGIN.l, r: MARGIN.r, t: 20, b: 10, pad: 4 },
    hovermode: "x",
    xaxis: stepAxis(steps, { showticklabels: false, ...cursor() }),
    yaxis: axis({ nticks: 4, ticksuffix, ...ticks }),
    shapes: marks.map((mark) => upright(mark.step - 0.5)),
    annotations: flags(marks, steps, width),
  };
  const describe = ({ pointIndex: at }) => [
    stepsFrom(timeline.first[columns[at]], timeline.last[columns[at]]),
    duration(means[at]) + (timeline.thinned ? " on average" : ""),
    peaks[at] > means[at] && `the slowest took at least ${duration(peaks[at])}`,
  ];
  return { traces: [line(peaks, colour("other")), line(means, colour("ink"))], layout, describe };
}

function logTicks(least, most) {
  const [from, to] = [Math.log10(least), Math.log10(most)];
  const factors = to - from < 2 ? [1, 3] : [1];
  const round = range(Math.floor(from), Math.ceil(to)).flatMap((power) => factors.map((factor) => factor * 10 ** power));
  const tickvals = round.filter((value) => value >= least && value <= most).filter((_, at, all) => at % Math.ceil(all.length / 4) === 0);
  return { type: "log", range: [from, to], tickvals, ticktext: tickvals.map(duration), ticksuffix: "" };
}

function addTimeline(data) {
  const { timeline } = data;
  const rowOf = new Map(timeline.ranks.map((rank, row) => [rank, row]));
  const rowsOf = (ranks) => new Set(ranks.filter((rank) => rowOf.has(rank)).map((rank) => rowOf.get(rank)));
  for (const mark of data.marks) mark.rows = rowsOf(mark.ranks);
  timeline.blamed = [...rowsOf(data.blamed)];
  for (const phase of timeline.phases) phase.usual = usualTimes(timeline, phase.mean);
  timeline.scale = fullScale(data);
  timeline.walls = stepTimes(timeline);
  MARGIN.l += 7 * Math.max(String(timeline.ranks.at(-1)).length - 2, 0);

  for (const end of document.querySelectorAll("[data-scale]")) end.textContent = `+${duration(timeline.scale * timeline.unit)}`;
  const choice = document.getElementById("pooling");
  choice.hidden = !timeline.thinned && timeline.first.length * CELL_WIDTH < document.querySelector(".map").clientWidth - 80;
  choice.addEventListener("change", redraw);
  addChart(document.getElementById("step-time"), (width) => stepTime(data, width));
  document.querySelectorAll(".map").forEach((element, index) => {
    addChart(element, (width) => heatMap(data, timeline.phases[index], width), { xaxis: "steps", yaxis: "rows" });
  });
}
