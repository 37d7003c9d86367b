// Draws the charts, and makes the page's pickers, filters, sorting and copy buttons work.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const hiddenEngines = () => new Set(all(".filters [type=checkbox]:not(:checked)").map((box) => box.value));
const PLOT_CONFIG = {
  responsive: true,
  displaylogo: false,
  // Only the buttons that work offline, and none where they would cover a phone's chart.
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
  displayModeBar: matchMedia("(hover: hover)").matches ? "hover" : false,
};

// Draws the charts that can be seen, one at a time, so that the first screen does not wait for the rest.
async function drawCharts() {
  for (const plot of all(".plot")) {
    if (!plot.offsetParent) continue;
    const hidden = hiddenEngines();
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
    const shown = data.map((trace) => !hidden.has(trace.meta));
    if (plot.dataset.shown === String(shown)) continue;
    plot.dataset.shown = shown;
    data.forEach((trace, index) => (trace.visible = shown[index]));
    // A finger that drags over a chart should scroll the page.
    if (!PLOT_CONFIG.displayModeBar) layout.dragmode = false;
    const config = layout.xaxis.fixedrange ? { ...PLOT_CONFIG, displayModeBar: false } : PLOT_CONFIG;
    await Plotly.react(plot, data, layout, config);
    await new Promise(setTimeout);
  }
  document.body.dataset.drawn = "";
}

function filterRows() {
  const hidden = hiddenEngines();
  const words = document.querySelector(".filters [type=search]").value.toLowerCase().split(/\s+/);
  for (const row of all("tbody tr")) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.classList.toggle("filtered", hidden.has(row.dataset.engine) || !words.every((word) => text.includes(word)));
  }
}

function sortBy(header) {
  const isNumber = header.classList.contains("number");
  const previous = header.getAttribute("aria-sort");
  const descending = previous ? previous === "ascending" : isNumber;
  all("th", header.parentNode).forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const text = (row) => row.cells[header.cellIndex].textContent;
  const value = (row) => parseFloat(text(row).replace(/[,≤]/g, ""));
  const sign = descending ? -1 : 1;
  const byText = (a, b) => sign * text(a).localeCompare(text(b), "en", { numeric: true });
  // A cell with no figure goes last, whichever way the column runs.
  const byValue = (a, b) => isNaN(value(a)) - isNaN(value(b)) || sign * (value(a) - value(b)) || 0;
  const body = header.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(isNumber ? byValue : byText));
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  await navigator.clipboard.writeText(command.textContent);
  button.textContent = "Copied";
}

for (const picker of all("section select")) {
  picker.addEventListener("change", () => {
    all(".charts", picker.closest("section")).forEach((view, index) => (view.hidden = index !== picker.selectedIndex));
    drawCharts();
  });
}
for (const header of all("th")) {
  header.addEventListener("click", () => sortBy(header));
  header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
}
all(".filters").forEach((filters) => filters.addEventListener("input", () => (filterRows(), drawCharts())));
all(".command button").forEach((button) => button.addEventListener("click", () => copyCommand(button)));
drawCharts();
