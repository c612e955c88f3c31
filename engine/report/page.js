"use strict";

const { runs, charts } = JSON.parse(document.getElementById("data").textContent);
const figures = [...document.querySelectorAll("figure")];
const runBoxes = [...document.querySelectorAll("input.run")];
const logBox = document.getElementById("log");
const filterBox = document.getElementById("filter");

// plotly.js reads tags in its labels, so whatever comes from a run is escaped.
const asText = (text) => text.replace(/[&<>]/g, (sign) => "&#" + sign.charCodeAt(0) + ";");

const kinds = [...new Set(runs.flatMap((run) => run.incidents.map((row) => row.kind)))].sort();

function curveTraces(curve) {
  const { name, colour } = runs[curve.run];
  const line = (points, style) => ({
    x: points.x,
    y: points.y,
    mode: points.x.length <= 30 ? "lines+markers" : "lines",
    marker: { color: colour, size: 5 },
    line: { color: colour, width: 1.6, ...style },
    name: asText(name),
  });
  const traces = (curve.abandoned ?? []).map((stretch) => ({
    ...line(stretch, { dash: "dot" }), opacity: 0.5, hoverinfo: "skip",
  }));
  if (curve.low) {
    const edge = { x: curve.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    traces.push({ ...edge, y: curve.low });
    traces.push({ ...edge, y: curve.high, fill: "tonexty", fillcolor: colour + "30" });
  }
  traces.push(line(curve));
  return traces;
}

// Marks use a hidden axis from 0 to 1, so that they do not change the metric's range.
function markTraces(curve) {
  const { name, colour, restarts, incidents } = runs[curve.run];
  const mark = { yaxis: "y2", name: asText(name), hoverinfo: "name+text" };
  const nonFinite = curve.non_finite ?? [];
  return [
    {
      ...mark,
      meta: "restarts",
      x: restarts.flatMap(([iteration]) => [iteration, iteration, null]),
      y: restarts.flatMap(() => [0, 1, null]),
      text: restarts.flatMap(([, description]) => Array(3).fill(asText(description))),
      mode: "lines",
      line: { color: colour, width: 1, dash: "dash" },
    },
    {
      ...mark,
      meta: "non-finite",
      x: nonFinite,
      y: nonFinite.map(() => 0.96),
      text: "not finite",
      mode: "markers",
      marker: { color: colour, symbol: "x", size: 8 },
    },
    ...kinds.map((kind, index) => {
      const rows = incidents.filter((row) => row.kind === kind);
      return {
        ...mark,
        meta: "incidents",
        x: rows.map((row) => row.first),
        y: rows.map(() => 0.89 - 0.05 * (index % 8)),
        text: rows.map((row) => asText(`${kind}: ${row.action}`) +
          (row.count > 1 ? `, ${row.count} times up to iteration ${row.last}` : "")),
        mode: "markers",
        marker: { color: colour, symbol: "triangle-down", size: 7, opacity: 0.7 },
      };
    }),
  ].filter((trace) => trace.x.length);
}

function draw(figure) {
  const curves = charts[figures.indexOf(figure)].curves.filter((c) => runBoxes[c.run].checked);
  const axis = { gridcolor: "#edf0f3", zeroline: false, automargin: true };
  const layout = {
    margin: { l: 52, r: 14, t: 8, b: 40 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#5f6b7a" },
    showlegend: false,
    hovermode: "x unified",
    hoverdistance: 8,
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, title: { text: "iteration", standoff: 4 }, hoverformat: ",d" },
    yaxis: { ...axis, type: logBox.checked ? "log" : "linear", exponentformat: "e", hoverformat: ".6~g" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  const buttons = [["toImage", "resetScale2d"]];
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: buttons };
  const traces = [...curves.flatMap(curveTraces), ...curves.flatMap(markTraces)];
  Plotly.react(figure.querySelector(".plot"), traces, layout, config);
}

// A run can have thousands of metrics, so a chart is drawn only when it comes near the screen.
const nearScreen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    nearScreen.unobserve(target);
    draw(target);
  }
}, { rootMargin: "1500px" });

function redraw() {
  figures.forEach((figure) => nearScreen.observe(figure));
}

function filter() {
  const wanted = filterBox.value.trim().toLowerCase();
  figures.forEach((figure, index) => {
    figure.hidden = !charts[index].name.toLowerCase().includes(wanted);
  });
  for (const group of document.querySelectorAll(".curves, details")) {
    group.hidden = !group.querySelector("figure:not([hidden])");
  }
  document.querySelectorAll("details").forEach((more) => (more.open = wanted !== ""));
}

[...runBoxes, logBox].forEach((box) => box.addEventListener("change", redraw));
filterBox.addEventListener("input", filter);
addEventListener("beforeprint", () => figures.filter((f) => f.checkVisibility()).forEach(draw));
redraw();
