// What migload adds to Locust's page: a banner on every tab, charts and reports on the SLO tab, and true settings.
const POLL_MS = 1000;
const COLOURS = { met: "#13784b", missed: "#c22f35", invalid: "#96600a" };
const COLUMN = "box-sizing: border-box; width: 100%; max-width: 1536px; margin: 0 auto; overflow-wrap: break-word";

const banner = document.createElement("div");
banner.id = "slo-banner";
banner.setAttribute("role", "status");
banner.style.cssText = `${COLUMN}; padding: 12px 24px 0`;
banner.innerHTML = `
  <div style="display: flex; flex-wrap: wrap; gap: 4px 16px; align-items: baseline">
    <b id="slo-verdict" style="padding: 2px 12px; border-radius: 12px; color: #fff"></b>
    <span id="slo-state"></span>
    <span id="slo-clock"></span>
    <a id="slo-report" href="./slo/report.html" target="_blank" style="color: inherit">Open the report</a>
  </div>
  <div id="slo-answer" style="margin-top: 6px; white-space: pre-line"></div>
  <div id="slo-notice" style="margin-top: 6px; color: #b26a00; white-space: pre-line"></div>
  <div id="slo-error" style="margin-top: 6px; color: #d1383d; white-space: pre-wrap"></div>`;

const panel = document.createElement("div");
panel.id = "slo-panel";
panel.hidden = true;
panel.style.cssText = `${COLUMN}; padding: 0 24px 64px`;
panel.innerHTML = `
  <p id="slo-scope"></p>
  <p id="slo-tokens"></p>
  <p id="slo-power"></p>
  <div id="slo-charts" style="display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 16px"></div>
  <div id="slo-reports"></div>`;
const part = (name) => banner.querySelector(`#slo-${name}`) ?? panel.querySelector(`#slo-${name}`);

// Locust warns of any host that is no URL, and pads its tables too widely for a phone. A toolbar would cover legends.
document.head.appendChild(document.createElement("style")).textContent = `
  .MuiFormControl-root:has([name="host"]) .MuiFormHelperText-root { display: none }
  #slo-charts .modebar { display: none }
  @media (max-width: 600px) { main .MuiTableCell-root { padding: 8px 6px } }`;

const refusal = Object.assign(document.createElement("p"), { id: "slo-refusal", role: "alert" });
refusal.style.cssText = "margin: 6px 0 0; color: #d1383d; white-space: pre-wrap; overflow-wrap: anywhere";

const root = document.getElementById("root");
const camel = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const snake = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
const ask = (path, options) => fetch(path, options).then((response) => response.json()).catch(() => null);
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
let plotly, drawn;

// Locust's page keeps its own copy of the settings and the state, in the Redux store that React's tree holds.
function findStore() {
  let node = root[Object.keys(root).find((key) => key.startsWith("__reactContainer"))]?.stateNode.current;
  while (node && !node.memoizedProps?.store) node = node.child;
  return node?.memoizedProps.store;
}

// That copy knows only of this tab's last form, so it is replaced by what is in force.
function showSettings(store, settings) {
  const { swarm } = store.getState();
  const payload = { extraOptions: structuredClone(swarm.extraOptions) };
  for (const [name, value] of Object.entries(settings)) {
    const option = payload.extraOptions[camel(name)];
    if (option) option.defaultValue = value;
    else payload[camel(name)] = value;
  }
  if (JSON.stringify(swarm) !== JSON.stringify({ ...swarm, ...payload })) {
    store.dispatch({ type: "swarm/setSwarm", payload });
  }
}

// An open form keeps the values that it was drawn with, so its untouched fields are made to follow another tab's edits.
let lastSettings = {};
function updateForm(settings) {
  for (const [name, value] of Object.entries(settings)) {
    const field = document.querySelector(`form input[name="${camel(name)}"]`);
    if (value === lastSettings[name] || field?.value !== `${lastSettings[name] ?? ""}`) continue;
    // React takes no notice of a value that is set in the usual way.
    Reflect.set(HTMLInputElement.prototype, "value", value ?? "", field);
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
  lastSettings = settings;
}

// Locust closes its Edit dialog whatever the answer is, so a form is checked before Locust hears of it.
let checked = false;
async function checkForm(event) {
  const form = event.target;
  if (checked || !form.elements.userCount) return;
  event.preventDefault();
  event.stopPropagation();
  const fields = [...form.elements].filter(({ name }) => name);
  const body = new URLSearchParams(fields.map(({ name, value }) => [snake(name), value]));
  const answer = await ask("./swarm?check", { method: "POST", body });
  if (answer?.field) return refuse(form.elements[camel(answer.field)] ?? form.elements.userCount, answer.message);
  refusal.remove();
  checked = true;
  form.requestSubmit();
  checked = false;
}

async function refuse(field, message) {
  refusal.textContent = message;
  field.closest(".MuiFormControl-root").append(refusal);
  const folded = field.closest(".MuiAccordion-root")?.querySelector('[aria-expanded="false"].MuiAccordionSummary-root');
  folded?.click();
  await pause(folded ? 600 : 0);
  field.focus();
  refusal.scrollIntoView({ block: "center" });
}

function time(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  return whole < 120 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

function clock({ state, elapsed_s: gone, duration_s: length }) {
  if (gone == null) return "";
  if (state === "finished") return `${time(gone)} measured`;
  if (gone < 0) return `at least ${time(-gone)} of warm-up left`;
  if (length == null) return `${time(gone)} gone, until you press Stop`;
  return gone > length ? "waiting for the last answers" : `${time(gone)} gone, ${time(length - gone)} left`;
}

// Its text, and the key of its colour.
function verdict({ verdict, standing, partial }) {
  if (partial && standing) return [`Partial: SLO ${standing} so far`, standing === "met" ? "invalid" : standing];
  if (verdict) return [{ invalid: "No verdict", none: "No SLO" }[verdict] ?? `SLO ${verdict}`, verdict];
  if (standing === "invalid") return ["No verdict so far", standing];
  return [standing ? `SLO ${standing} so far` : "", standing];
}

function listReports(paths) {
  if (part("reports").children.length === paths.length) return;
  const lines = paths.map((path, index) => {
    const link = Object.assign(document.createElement("a"), { target: "_blank", style: "color: inherit" });
    Object.assign(link, { href: `./slo/report.html?test=${index + 1}`, textContent: `Report of test ${index + 1}` });
    const line = document.createElement("p");
    line.append(link, ` in ${path.replace(/.report\.html$/, "")}`);
    return line;
  });
  part("reports").replaceChildren(...lines);
}

function describe(state) {
  const [text, tone] = verdict(state);
  const over = state.state === "finished";
  banner.hidden = state.state === "idle";
  Object.assign(part("verdict"), { textContent: text, hidden: !text });
  part("verdict").style.background = COLOURS[tone] ?? "#5b6675";
  part("state").textContent = `State: ${state.state}${state.origin && ` (${state.origin})`}`;
  part("clock").textContent = clock(state);
  part("report").hidden = !state.report;
  part("answer").textContent = over ? state.answer : state.reasons.join("\n") || state.evidence;
  part("notice").textContent = state.notice;
  part("error").textContent = state.error;
  part("scope").textContent = over
    ? "These figures cover the whole measured time."
    : "Rates and percentiles are the latest. Attainment covers the run so far, and judges open requests as they stand.";
  part("scope").hidden = !state.workloads.length;
  const streams = state.workloads.filter((workload) => workload.tokens_per_s != null);
  const rates = streams.map(({ name, tokens_per_s: rate }) => `${name} ${Math.round(rate).toLocaleString("en")}`);
  Object.assign(part("tokens"), { textContent: `Tokens a second: ${rates.join(", ")}`, hidden: !rates.length });
  const absent = state.power_absent ? `Power: not measured. ${state.power_absent}` : "";
  const watts = state.power_w?.toFixed(state.power_w < 100 ? 1 : 0);
  part("power").textContent = watts ? `Power: ${watts} W${over ? " on average" : ""}` : absent;
  listReports(state.reports);
}

async function draw(element, x, { title, lines, levels }) {
  const line = { color: "#d1383d", dash: "dash", width: 1.5 };
  const shapes = levels.map((y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line }));
  // Plotly reads tags in its labels.
  const plain = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const data = lines.map(([name, y]) => ({ name: plain(name), x, y, mode: "lines+markers", marker: { size: 4 } }));
  const xaxis = { title: { text: "Measured time (s)" }, range: [x[0], Math.max(x[0] + 10, x.at(-1) + 1)] };
  const yaxis = { title: { text: title }, rangemode: levels.length ? "normal" : "tozero" };
  element.ariaLabel = title;
  await drawChart(element, { data, layout: { shapes, xaxis, yaxis, showlegend: true, uirevision: title } });
  if (Math.abs(element.querySelector(".main-svg").clientWidth - element.clientWidth) > 1) Plotly.Plots.resize(element);
}

async function drawCharts() {
  const ink = getComputedStyle(document.body).color;
  for (const [name, value] of [["--quiet", ink], ["--rule", "#8884"], ["--card", "#0000"]]) {
    document.documentElement.style.setProperty(name, value);
  }
  const { time_s: x, charts } = (await ask("./slo/charts")) ?? {};
  const box = part("charts");
  if (!x || drawn === (drawn = JSON.stringify([ink, box.clientWidth, x]))) return;
  for (const unused of [...box.children].slice(charts.length)) {
    Plotly.purge(unused);
    unused.remove();
  }
  while (box.children.length < charts.length) {
    box.append(Object.assign(document.createElement("div"), { style: "min-width: 0; height: 300px" }));
  }
  for (const [index, chart] of charts.entries()) {
    await (plotly ??= new Promise((onload) => {
      document.head.append(Object.assign(document.createElement("script"), { src: "./slo/plotly.js", onload }));
    }));
    await draw(box.children[index], x, chart);
  }
}

// Locust's page is React's, which may replace its parts at any time.
function show() {
  if (!panel.isConnected) document.querySelector("main")?.after(panel);
  if (!banner.isConnected) document.querySelector("main")?.before(banner);
  const tab = document.querySelector('[role="tab"][aria-selected="true"]')?.textContent;
  panel.hidden = tab !== "SLO";
}

new MutationObserver(show).observe(root, { subtree: true, childList: true, attributeFilter: ["aria-selected"] });
document.addEventListener("submit", checkForm, true);

let store, wake;
while (!(store = findStore())) await pause(20);
// The New button must not open a form that still holds the last test's edits.
let locustsState;
store.subscribe(() => locustsState !== (locustsState = store.getState().swarm.state) && wake?.());

for (let stage; ; ) {
  const woken = new Promise((resume) => (wake = resume));
  const state = await ask("./slo/state");
  if (state) {
    showSettings(store, state.settings);
    updateForm(state.settings);
    // Locust asks for its tables only while it believes that a test runs, and out of step with the banner.
    if (stage !== (stage = [state.settings.state, state.state, state.report, panel.hidden || state.elapsed_s].join())) {
      store.dispatch({ type: "api/invalidateTags", payload: ["stats"] });
    }
    describe(state);
    show();
    if (!panel.hidden && !document.querySelector("form")) await drawCharts();
  }
  await Promise.race([woken, pause(POLL_MS)]);
}
