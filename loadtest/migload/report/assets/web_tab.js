// The part of Locust's SLO tab below its table: the run's state, its power, and live charts.
const POLL_MS = 1000;
const MAX_POINTS = 3600;

const panel = document.createElement("div");
panel.id = "slo-panel";
panel.hidden = true;
panel.style.cssText = "box-sizing: border-box; width: 100%; max-width: 1536px; margin: 0 auto; padding: 16px 24px; overflow-wrap: anywhere";
panel.innerHTML = `
  <p><b id="slo-state"></b> <a href="./slo/report.html" target="_blank" style="color: inherit">Open the report</a></p>
  <p id="slo-error" style="color: #d1383d; white-space: pre-wrap"></p>
  <p id="slo-power"></p>
  <div style="display: flex; flex-wrap: wrap; gap: 16px">
    <div id="slo-attainment" style="flex: 1 1 420px; min-width: 0; height: 300px"></div>
    <div id="slo-watts" style="flex: 1 1 420px; min-width: 0; height: 300px"></div>
  </div>`;
const part = (name) => panel.querySelector(`#slo-${name}`);

let samples = [];
let wasLive = false;
let plotly;

function remember(state) {
  const live = ["warming up", "measuring"].includes(state.state);
  if (live) samples = [...(wasLive ? samples.slice(-MAX_POINTS) : []), { ...state, at: performance.now() }];
  wasLive = live;
}

function describe(state) {
  const verdict = state.verdict ? `, verdict: ${state.verdict}` : "";
  part("state").textContent = `State: ${state.state}${verdict}${state.origin && ` (${state.origin})`}.`;
  part("error").textContent = state.error ?? "";
  panel.querySelector("a").hidden = !state.report;
  const absent = state.power_absent ? `Power: not measured. ${state.power_absent}` : "";
  part("power").textContent = state.power_w == null ? absent : `Power: ${state.power_w.toFixed(1)} W`;
}

async function draw(name, title, traces, targets = []) {
  const data = traces.filter((trace) => trace.y.some((value) => value != null));
  part(name).hidden = !data.length;
  if (!data.length) return;
  plotly ??= new Promise((onload) => {
    document.head.append(Object.assign(document.createElement("script"), { src: "./slo/plotly.js", onload }));
  });
  await plotly;
  const line = { color: "#d1383d", dash: "dash", width: 1.5 };
  const shapes = targets.map((y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line }));
  const x = samples.map((sample) => (sample.at - samples[0].at) / 1000);
  const lines = data.map((trace) => ({ ...trace, x, mode: "lines+markers", marker: { size: 4 } }));
  const xaxis = { title: { text: "Time watched (s)" }, range: [0, Math.max(30, x.at(-1) + 1)] };
  const layout = { shapes, xaxis, yaxis: { title: { text: title } }, showlegend: true, uirevision: 1 };
  await drawChart(part(name), { data: lines, layout });
  Plotly.Plots.resize(part(name));
}

async function drawCharts() {
  const ink = getComputedStyle(document.body).color;
  for (const [name, value] of [["--quiet", ink], ["--rule", "#8884"], ["--card", "#0000"]]) {
    document.documentElement.style.setProperty(name, value);
  }
  const judged = (samples.at(-1)?.workloads ?? []).filter((workload) => workload.target != null);
  const attainments = judged.map(({ name }) => ({
    // Plotly reads tags in its labels.
    name: name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;"),
    y: samples.map((sample) => {
      const share = sample.workloads.find((workload) => workload.name === name)?.attainment;
      return share == null ? null : 100 * share;
    }),
  }));
  await draw("attainment", "Attainment so far (%)", attainments, judged.map(({ target }) => 100 * target));
  await draw("watts", "Power (W)", [{ name: "all GPUs", y: samples.map((sample) => sample.power_w) }]);
}

// Locust's page is React's, which may replace its parts at any time. An error shows on every tab.
function show() {
  if (!panel.isConnected) document.querySelector("main")?.after(panel);
  const tab = document.querySelector('[role="tab"][aria-selected="true"]')?.textContent;
  panel.hidden = tab !== "SLO" && !part("error").textContent;
}

new MutationObserver(show).observe(document.getElementById("root"), {
  subtree: true,
  childList: true,
  attributeFilter: ["aria-selected"],
});

for (;;) {
  const state = await fetch("./slo/state").then((response) => response.json()).catch(() => null);
  if (state) {
    remember(state);
    describe(state);
    show();
    if (!panel.hidden) await drawCharts();
  }
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
