// Everything that comes from the daemon goes in through textContent, so it is never markup.
"use strict";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const PLOT_HEIGHT = 170;
const MAX_CURVES = 12;

const cards = new Map(); // by the group's name
const onScreen = new Set();
const find = (selector, within = document) => within.querySelector(selector);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const whole = (number) => number.toLocaleString("en");
const ranks = (list) => `rank${list.length > 1 ? "s" : ""} ${list.join(", ")}`;
const counted = (count, one, many) => `${whole(count)} ${count === 1 ? one : many}`;

function brief(number, digits = 5) {
  if (number === null) return "not finite";
  const size = Math.abs(number);
  const rounded = Number(number.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Leaves it alone if nothing has changed, so that a selection survives.
function fill(element, children) {
  const spell = (nodes) => [...nodes].map((node) => node.outerHTML).join("");
  if (spell(element.children) !== spell(children)) element.replaceChildren(...children);
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

// `columns` has a function for each heading. A column without any text is left out.
function fillTable(element, items, columns) {
  const used = Object.entries(columns).filter(([, cell]) => items.some((it) => cell(it) !== ""));
  const table = make("table");
  table.insertRow().append(...used.map(([heading]) => make("th", heading)));
  for (const it of items) table.insertRow().append(...used.map(([, cell]) => make("td", cell(it))));
  fill(element, [table]);
}

class Curve {
  constructor(name, parent) {
    this.element = parent.appendChild(make("figure"));
    this.readout = make("span");
    this.element.appendChild(make("h3", `${name} `)).append(this.readout);
  }

  show({ steps, values }, recoveries) {
    this.recoveries = recoveries;
    const finite = values.filter((value) => value !== null);
    const isLog = Math.min(...finite) > 1e-20 && Math.max(...finite) > 50 * Math.min(...finite);
    const look = [isLog, colour("curve"), this.element.clientWidth].join();
    if (look !== this.look) {
      this.look = look;
      this.plot?.destroy();
      this.plot = new uPlot(this.options(isLog), [steps, values], this.element);
    }
    this.plot.setData([steps, values]);
    this.read(this.plot);
  }

  options(isLog) {
    const axis = { stroke: colour("quiet"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    const spell = (plot, ticks) => ticks.map((tick) => (tick === null ? "" : brief(tick, 4)));
    const wholeSteps = [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((it) => it * 10 ** power));
    const lastStep = (high) => Math.max(high, 1, ...this.recoveries.map((it) => it.step));
    return {
      width: this.element.clientWidth,
      height: PLOT_HEIGHT,
      padding: [8, 28, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: { x: { time: false, range: (plot, low, high) => [low, lastStep(high)] }, y: { distr: isLog ? 3 : 1 } },
      axes: [{ ...axis, size: 26, space: 80, incrs: wholeSteps }, { ...axis, size: 58, values: spell, grid: { ...axis.grid, show: !isLog } }],
      series: [{}, { stroke: colour("curve"), width: 1.5 }],
      hooks: { draw: [(plot) => this.markRecoveries(plot)], setCursor: [(plot) => this.read(plot)] },
    };
  }

  markRecoveries(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.strokeStyle = colour("warning");
    ctx.setLineDash([4 * devicePixelRatio, 3 * devicePixelRatio]);
    ctx.beginPath();
    for (const { step } of this.recoveries) {
      ctx.moveTo(plot.valToPos(step, "x", true), bbox.top);
      ctx.lineTo(plot.valToPos(step, "x", true), bbox.top + bbox.height);
    }
    ctx.stroke();
    ctx.restore();
  }

  read({ data: [steps, values], cursor }) {
    const at = Math.min(cursor.idx ?? Infinity, steps.length - 1);
    this.readout.textContent = `${brief(values[at])} at step ${whole(steps[at])}`;
  }
}

class Card {
  constructor(name) {
    this.element = find("#card").content.firstElementChild.cloneNode(true);
    this.element.id = `group-${name}`;
    this.element.dataset.name = find("h2", this.element).textContent = name;
    this.curves = new Map();
    find("#groups").append(this.element);
    watcher.observe(this.element);
  }

  show(group, details) {
    const part = (selector) => find(selector, this.element);
    Object.assign(part(".state"), { textContent: group.state, className: `state ${group.state}` });
    setText(part(".facts"), factsOf(group));
    Object.assign(part("progress"), { hidden: !group.steps, max: group.steps || 1, value: group.step });
    fill(part(".notices"), noticesOf(group).map((text) => make("li", text)));
    setText(part(".error"), group.error ?? "");
    const others = (it) => group.waiting_for.length && !group.waiting_for.includes(it.rank);
    fillTable(part(".members"), group.members, {
      rank: (it) => it.rank,
      host: (it) => it.host ?? "",
      pid: (it) => it.pid ?? "",
      "waits for": (it) => (others(it) ? ranks(group.waiting_for) : ""),
      "has waited": (it) => `${it.round_wait_s.toFixed(1)} s`,
      restarts: (it) => it.restarts,
      counters: (it) => Object.entries(it.counters).filter(([, n]) => n).map(([name, n]) => `${name} ${whole(n)}`).join(", "),
      digest: (it) => it.digest?.slice(0, 12) ?? "",
    });
    if (details) {
      this.showCurves(details, part(".curves"));
      showLog(details.lines, part(".log"));
    }
  }

  showCurves({ curves, recoveries }, parent) {
    const names = Object.keys(curves).slice(0, MAX_CURVES);
    if (names.join("\0") !== [...this.curves.keys()].join("\0")) {
      this.clearCurves();
      this.curves = new Map(names.map((name) => [name, new Curve(name, parent)]));
    }
    for (const [name, curve] of this.curves) curve.show(curves[name], recoveries);
  }

  clearCurves() {
    for (const curve of this.curves.values()) {
      curve.plot?.destroy();
      curve.element.remove();
    }
  }

  remove() {
    this.clearCurves();
    watcher.unobserve(this.element);
    onScreen.delete(this.element.dataset.name);
    this.element.remove();
  }
}

function factsOf(group) {
  const facts = group.program === group.name ? [] : [group.program];
  if (group.script) facts.push(counted(group.step, "call", "calls"));
  else if (group.step || group.steps) facts.push(`step ${whole(group.step)}${group.steps ? ` of ${whole(group.steps)}` : ""}`);
  if (group.recoveries) facts.push(counted(group.recoveries, "recovery", "recoveries"));
  const figures = { ...(group.committed_step === null ? group.metrics : {}), ...group.fields };
  return [...facts, ...Object.entries(figures).map(([name, value]) => `${name} ${brief(value)}`)].join(" · ");
}

function noticesOf(group) {
  const waits = Object.entries(group.pipes?.waits_for ?? {});
  return [
    group.waiting_for.length && `waiting for ${ranks(group.waiting_for)} for ${group.waited_s} s`,
    ...waits.map(([name, why]) => `waiting for ${name}: ${why}`),
    group.last_fault && !group.error && `last recovery (dashed in the curves): ${group.last_fault.split("\n")[0]}`,
    group.checkpoint_error,
    group.warning,
  ].filter(Boolean);
}

function showLog(lines, element) {
  const wasAtEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 4;
  const spell = ({ time, rank, text }) =>
    `${new Date(time * 1000).toLocaleTimeString("en-GB")} ${rank === null ? "" : `[${rank}] `}${text}`;
  setText(element, lines.map(spell).join("\n") || "nothing yet");
  if (wasAtEnd) element.scrollTop = element.scrollHeight;
}

function showSection(selector, items, columns) {
  find(selector).hidden = !items.length;
  fillTable(find(`${selector} .table`), items, columns);
}

function show({ groups, jobs, details }) {
  find("#summary").textContent = groups.length ? counted(groups.length, "group", "groups") : "no groups are loaded";
  const link = (it) => Object.assign(make("a", it.name, it.state), { href: `#group-${it.name}`, title: it.state });
  fill(find("#index"), groups.map(link));
  find("#index").hidden = groups.length < 2;
  showSection("#jobs", jobs, {
    job: (it) => it.job,
    group: (it) => it.name,
    state: (it) => it.state,
    done: (it) => `${whole(it.done)}${it.items === null ? "" : ` of ${whole(it.items)}`}`,
    failed: (it) => whole(it.failed),
    "a second": (it) => brief(it.rate ?? 0, 3),
    error: (it) => it.error ?? "",
  });
  const byName = new Map(groups.map((it) => [it.name, it]));
  const pipes = groups.flatMap((it) => (it.pipes?.feeds ?? []).map((to) => ({ from: it, to, inbox: byName.get(to)?.pipes })));
  showSection("#pipes", pipes, {
    pipe: (it) => `${it.from.name} → ${it.to}`,
    pushed: (it) => whole(it.from.pipes.pushed),
    "in the inbox": (it) => whole(it.inbox?.in_inbox ?? 0),
    consumed: (it) => whole(it.inbox?.consumed ?? 0),
    "held back": (it) => new Map(Object.entries(it.from.pipes.waits_for)).get(it.to) ?? "",
  });
  for (const [name, card] of cards) {
    if (!byName.has(name) && cards.delete(name)) card.remove();
  }
  for (const group of groups) {
    if (!cards.has(group.name)) cards.set(group.name, new Card(group.name));
    cards.get(group.name).show(group, Object.hasOwn(details, group.name) && details[group.name]);
  }
}

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) onScreen[isIntersecting ? "add" : "delete"](target.dataset.name);
});

let heardAt = null;

async function ask() {
  const query = new URLSearchParams([...onScreen].map((name) => ["group", name]));
  const response = await fetch(`live?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  if (response?.ok) return { news: await response.json().catch(() => null) };
  return { refusal: await response?.text() };
}

async function poll() {
  const { news, refusal } = await ask();
  const since = heardAt ? ` This is how things stood at ${heardAt.toLocaleTimeString("en-GB")}.` : "";
  setText(find("#gone"), news ? "" : (refusal || "The daemon is gone, or does not answer.") + since);
  document.body.classList.toggle("is-gone", !news);
  const isFirst = news && !heardAt;
  heardAt = news ? new Date() : heardAt;
  // A tab that is hidden gets no animation frames, and so asks for nothing.
  setTimeout(() => requestAnimationFrame(poll), isFirst ? 50 : POLL_MS);
  if (news) show(news);
}

poll();
