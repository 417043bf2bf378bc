// Draws plotly figures in the page's own colours. Locust's SLO tab uses it too.
function drawChart(element, figure) {
  const style = getComputedStyle(document.documentElement);
  const [ink, rule, card] = ["--quiet", "--rule", "--card"].map((name) => style.getPropertyValue(name));
  const axis = {
    gridcolor: rule, linecolor: rule, zerolinecolor: rule, automargin: true, exponentformat: "none",
    minorloglabels: "complete", ticklabelstandoff: 4, title: { standoff: 8 },
  };
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: ink },
    colorway: ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8064c9", "#8a8f2a"],
    paper_bgcolor: card,
    plot_bgcolor: card,
    margin: { l: 48, r: 16, t: 16, b: 40 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { namelength: 60 },
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: axis,
    yaxis: axis,
  };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };
  return Plotly.react(element, figure.data, { ...figure.layout, template: { layout } }, config);
}

// Of labels that would print over each other, that of the later trace stays. A hover shows the others.
function thinLabels(element) {
  const shown = [];
  for (const label of [...element.querySelectorAll(".textpoint text")].reverse()) {
    const box = label.getBoundingClientRect();
    const clear = shown.every(
      (other) => box.left > other.right || box.right < other.left || box.top > other.bottom || box.bottom < other.top,
    );
    label.style.visibility = clear ? "visible" : "hidden";
    if (clear) shown.push(box);
  }
}

// Plotly takes a legend's rows out of the plot, which on a phone would leave little of it.
function makeRoomForLegend(element, height) {
  const rows = element.querySelector(".legend .bg")?.getBoundingClientRect().height ?? 0;
  const needed = `${Math.round(height + Math.min(Math.max(rows - 30, 0), 200))}px`;
  if (element.style.height === needed) return;
  element.style.height = needed;
  return Plotly.Plots.resize(element);
}

// A long name would run off a phone's screen, or leave no room for its bar. The tables have it whole.
function withShortNames(figure) {
  const short = (name, most) => {
    const letters = String(name).match(/&\w+;|./gsu) ?? [];
    return letters.length > most ? [...letters.slice(0, most - 10), "\u2026", ...letters.slice(-9)].join("") : name;
  };
  const labels = figure.layout.yaxis.type === "category" ? figure.data.flatMap((trace) => trace.y) : [];
  const labelalias = Object.fromEntries(labels.map((label) => [label, short(label, 22)]));
  const data = figure.data.map((trace) => ({ ...trace, name: short(trace.name, 36) }));
  return { data, layout: { ...figure.layout, yaxis: { ...figure.layout.yaxis, labelalias } } };
}

function followLinks(element) {
  const target = ({ points: [point] }) => point.data.meta?.links?.[point.pointNumber];
  const cursor = (shape) => element.querySelector(".nsewdrag").style.setProperty("cursor", shape);
  element.on("plotly_click", (event) => target(event) && location.assign(target(event)));
  element.on("plotly_hover", (event) => target(event) && cursor("pointer"));
  element.on("plotly_unhover", () => cursor(""));
}

async function drawPage() {
  const phone = matchMedia("(max-width: 600px)");
  for (const element of document.querySelectorAll(".chart")) {
    const figure = JSON.parse(element.nextElementSibling.textContent);
    const tidy = () => (thinLabels(element), makeRoomForLegend(element, figure.layout.height));
    const draw = () => drawChart(element, phone.matches ? withShortNames(figure) : figure);
    await draw();
    phone.addEventListener("change", draw);
    element.on("plotly_afterplot", () => void tidy());
    await tidy();
    followLinks(element);
  }
  document.body.dataset.drawn = "true";
}
