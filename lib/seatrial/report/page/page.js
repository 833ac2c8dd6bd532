"use strict";
// Users' text enters the page only through append(), which never reads it as markup.
const byId = (id) => document.getElementById(id);
const { dates, tests, summaries } = JSON.parse(byId("data").textContent);
const BATCH = 50; // rows of a section that are drawn at once
const COSTLIEST = 10; // tests whose hours show at first
const MARKS = {
  p: ["passed", "·"], f: ["failed", "F"], e: ["error", "E"], k: ["flaky", "~"], u: ["suspect", "?"],
  s: ["skipped", "S"], c: ["cancelled", "C"], "-": ["absent", ""],
};
const BLAME = { test: "Code", infra: "Cluster", unclear: "Code or cluster: unclear" };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const dayNames = Object.fromEntries(dates.map((date) => [date, new Date(date).toUTCString().slice(5, 11).replace(/^0/, "")]));
const day = (date) => dayNames[date];
const number = (value) =>
  value && (Math.abs(value) >= 1e6 || Math.abs(value) < 1e-3) ? value.toExponential(2) : String(+value.toPrecision(5));

function chart(title, note, points, { reference = [], limits = {}, changes = [], baseline = null, xName, xTitle, yTitle }) {
  const caption = html("figcaption", {}, html("b", {}, title), note && ` ${note}`);
  if (!points.length) return html("figure", {}, caption);
  const all = [...points, ...reference];
  const xs = all.map(([x]) => x), ys = [...all.map(([, y]) => y), ...Object.values(limits), ...(baseline === null ? [] : [baseline])];
  const [x0, x1, y0, y1] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  const log = y0 > 0 && y1 / y0 > 100; // or a divergence would flatten all before it
  const scale = log ? Math.log : (y) => y;
  const X = (x) => 72 + 278 * (x1 > x0 ? (x - x0) / (x1 - x0) : 0.5);
  const Y = (y) => 128 - 110 * (y1 > y0 ? (scale(y) - scale(y0)) / (scale(y1) - scale(y0)) : 0.5);
  const line = (list, kind) => svg("path", { class: kind, d: `M${list.map(([x, y]) => [X(x), Y(y)]).join("L")}` });
  const label = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  return html("figure", {}, svg("svg", { viewBox: "0 0 360 150", role: "img", "aria-label": title },
    line(points, ""),
    svg("path", { class: "dots", d: points.slice(points.length > 30 ? -1 : 0).map(([x, y]) => `M${X(x)},${Y(y)}h0`).join("") }),
    reference.length && line(reference, "guide"),
    Object.entries(limits).flatMap(([name, y]) => [
      svg("path", { class: "guide", d: `M72,${Y(y)}H350` }),
      label(76, Y(y) + (name === "at least" && Y(y) < 120 ? 12 : -4), "start", `${name} ${y}`)]),
    baseline !== null && [svg("path", { class: "baseline", d: `M72,${Y(baseline)}H350` }),
      label(211, Y(baseline) - 5, "middle", `baseline ${number(baseline)}`)],
    changes.map(([x]) => svg("path", { class: "guide change", d: `M${X(x)},12V130` })),
    label(66, Y(y1) + 4, "end", number(y1)), y1 > y0 && label(66, 132, "end", number(y0)), log && label(66, 77, "end", "log"),
    label(72, 145, "start", xName(x0)), x1 > x0 && label(350, 145, "end", xName(x1)),
    label(211, 145, "middle", xTitle),
    svg("text", { transform: "translate(12 73) rotate(-90)", "text-anchor": "middle" },
      yTitle.length > 24 ? `…${yTitle.slice(-23)}` : yTitle)), caption);
}

function shift([at, before, after]) {
  const share = before ? ` ${+Math.abs((100 * (after - before)) / before).toPrecision(2)}%` : "";
  return `${after > before ? "up" : "down"}${share} since ${day(dates[at])} (${number(before)} to ${number(after)})`;
}

function command([purpose, words]) {
  const code = html("code", {}, words), copy = html("button", { "aria-live": "polite" }, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard is missing from a page that is served over plain HTTP.
    copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  };
  copy.onblur = () => (copy.textContent = "Copy");
  return html("p", { class: "command" }, `${purpose}: `, code, copy);
}

function evidence(result) {
  return html("div", {},
    result.verdict === "passed" && html("p", {}, result.headline),
    result.notes.map((note) => html("p", {}, note)),
    html("p", {},
      result.prefect && html("a", { href: result.prefect }, "Run in Prefect"),
      result.log && html("a", { href: result.log }, "Log"),
      html("span", { class: "dim" }, result.facts.join(" · "))),
    result.commands.map(command),
    result.excerpt && html("pre", { tabindex: 0 }, result.excerpt),
    result.stacks.length > 0 && html("p", {}, "Stacks when it was ended, innermost frame first:"),
    result.stacks.length > 0 && html("pre", { tabindex: 0 }, result.stacks.join("\n").replaceAll(" < ", "\n    ")),
    result.newLines.length > 0 && html("p", {}, "Not in its last passing log:"),
    result.newLines.length > 0 && html("pre", { tabindex: 0 }, result.newLines.join("\n")));
}

// A failure stands through a later night that gave no verdict on the code, so a row may show two results.
const resultsOf = (test) => (test.lastFailure ? [test.lastFailure, test] : [test]);

function detail(test) {
  const curves = test.curves.map((curve) =>
    chart(`${curve.label} on ${day(resultsOf(test)[0].date)}`, curve.note, curve.points, { ...curve, xName: String, xTitle: "step", yTitle: curve.label }));
  const trends = test.trends.map((trend) =>
    chart(`${trend.label} by night`, trend.changes.map(shift).join("; "),
      trend.values.map((y, x) => [x, y]).filter(([, y]) => y !== null),
      { ...trend, xName: (x) => day(dates[x]), xTitle: "night", yTitle: trend.label }));
  const hasBaseline = (n) => test.trends[n].baseline !== null;
  const charts = html("div", { class: "charts" }, trends.filter((_, n) => hasBaseline(n)), curves, trends.filter((_, n) => !hasBaseline(n)));
  return html("div", { class: "detail" }, resultsOf(test).flatMap((result, n) => [
    test.lastFailure && html("h3", {}, `${day(result.date)}: ${result.verdict}`), evidence(result), !n && charts]));
}

// Cells are most of the page, so a row gets its own only when it comes near the screen.
const nearby = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    nearby.unobserve(target);
    const cells = [...target.dataset.nights].map((mark, n) =>
      html("i", { class: MARKS[mark][0], title: `${day(dates[n])}: ${MARKS[mark][0]}` }, MARKS[mark][1]));
    target.querySelector(".nights").replaceChildren(...cells.reverse());
  }
}, { rootMargin: "600px" });

const keyOf = (test) => `${test.suite}/${test.id}`;

// The first is tonight's. A pass from an earlier night is no verdict on a night that the test missed.
function verdictsOf(test) {
  const absent = test.notRun ? ["not run"] : test.section === "No recent result" ? ["no result"] : [];
  if (absent.length && test.verdict === "passed") return absent;
  const own = isSuspect(test) ? "suspect" : test.flaky ? "flaky" : test.verdict;
  return [...absent, own, ...(test.lastFailure ? ["failed"] : [])];
}

const isSuspect = (test) => test.nights[dates.indexOf(test.date)] === "u";

// The first result has the dates of the trouble. A second is of a later night.
function story(test, result, n) {
  const wasSlow = test.nights.includes("u", dates.indexOf(test.lastPass) + 1); // it passed after its last good night
  const when = [
    result.cause !== "code" && result.cause?.replaceAll("_", " "),
    ...(n ? [] : [
      test.since && `${wasSlow ? "slow " : test.lastFailure ? "failing " : ""}since ${day(test.since)}`,
      result.verdict !== "passed" &&
        (test.lastPass ? `${wasSlow ? "last good night" : "last passed"} ${day(test.lastPass)}` : `no ${wasSlow ? "good night" : "pass"} in this report`),
      !test.lastFailure && test.date !== dates.at(-1) && `last ran ${day(test.date)}`]),
  ].filter(Boolean).join(" · ");
  return [
    result.verdict !== "passed" && html("span", { class: "wide" }, n && `Then, on ${day(result.date)}: `, result.headline),
    isSuspect(test) && html("span", { class: "wide" }, result.notes.find((note) => note.startsWith("suspect: "))?.slice(9)),
    when && html("span", { class: "wide when" }, result.blame && html("b", {}, `${BLAME[result.blame]} · `), when),
    ...result.changes.map((line) => html("span", { class: "wide dim" }, line))];
}

function row(test, open) {
  const shifts = test.trends.filter((t) => t.changes.length).map((t) => `${t.label} is ${shift(t.changes.at(-1))}`);
  const passes = test.nights.replace(/[^pku]/g, "").length, runs = test.nights.replaceAll("-", "").length;
  const node = html("details", { "data-nights": test.nights, "data-key": keyOf(test) }, html("summary", {},
    html("span", {}, verdictsOf(test).map((name) => html("span", { class: `tag ${name.includes(" ") ? "not-run" : name}` }, name)), html("b", {}, test.id), " ",
      html("span", { class: "dim" }, `${test.team} / ${test.suite}`)),
    html("span", { class: "nights", tabindex: -1, role: "img", "aria-label": `passed ${passes} of ${runs} nights` }),
    test.notRun && html("span", { class: "wide" }, `Not run: ${test.notRun.startsWith("its ") ? "" : "its suite "}${test.notRun}`),
    resultsOf(test).flatMap((result, n) => story(test, result, n)),
    shifts.map((line) => html("span", { class: "wide dim" }, line))));
  const draw = () => node.childElementCount === 1 && node.append(detail(test));
  nearby.observe(node);
  node.addEventListener("toggle", () => {
    draw();
    for (const log of node.querySelectorAll("pre:first-of-type")) log.scrollTo(0, log.scrollHeight); // the end tells most
  });
  node.firstChild.addEventListener("click", () => {
    // Only what the reader opened goes into the address, the latest last. An empty value says that none is open.
    const keys = address().getAll("open").filter((key) => key && key !== keyOf(test));
    setAddress("open", node.open ? (keys.length ? keys : [""]) : [...keys, keyOf(test)]);
  });
  if (open) { node.open = true; draw(); }
  return node;
}

// Draws the rows in batches. With `folded`, that line stands for all of them until it is pressed.
function rows(members, isOpen, folded) {
  const more = html("button", {}), node = html("div", {}, more);
  let drawn = 0;
  function drawMore(count) {
    const added = members.slice(drawn, (drawn += count)).map((test) => row(test, isOpen(test)));
    more.before(...added);
    more.hidden = drawn >= members.length;
    more.textContent = drawn ? `Show more (${members.length - drawn} left)` : folded;
    return added;
  }
  more.onclick = () => drawMore(BATCH)[0].firstChild.focus(); // the button may be gone now
  drawMore(Math.max(folded ? 0 : BATCH, members.findLastIndex(isOpen) + 1));
  return node;
}

function section(name, members) {
  const span = dates.length > 1 ? `nights up to ${day(dates.at(-1))}` : day(dates[0]);
  const chosen = address().getAll("open");
  const byDefault = name === "New failures" ? members.length <= 2 : name !== "Not run" && tests.length <= 2;
  const isOpen = (test) => (chosen.length ? chosen.includes(keyOf(test)) : byDefault);
  const bySuite = name === "Not run" && !byId("find").value.trim();
  const groups = bySuite ? [...new Set(members.map((test) => test.suite))].map((suite) => members.filter((test) => test.suite === suite)) : [members];
  const drawn = groups.map((own) =>
    rows(own, isOpen, bySuite && own.length > 1 && `${own[0].team} / ${own[0].suite}: show its ${own.length} tests that did not run`));
  return html("section", {}, html("h2", {}, `${name} (${members.length})`),
    drawn.some((node) => node.childElementCount > 1) && html("div", { class: "axis dim" }, html("span", {}, html("bdi", {}, span))), drawn);
}

// The address holds the filters and the open rows, so that it can be sent on, reloaded and gone back to.
const FILTERS = ["team", "verdict", "find"];
const address = () => new URLSearchParams(location.hash.slice(1));

function setAddress(name, values, replace = false) {
  const fields = address();
  fields.delete(name);
  for (const value of values) fields.append(name, value);
  history[replace ? "replaceState" : "pushState"](null, "", `#${fields}`);
}

function matches(test, verdict) {
  const verdicts = verdictsOf(test), passed = ["passed", "flaky", "suspect"].includes(verdicts[0]);
  if (verdict === "flaky") return test.flakyLately;
  return verdict === "passed" ? passed : verdict === "did not pass" ? !passed : verdicts.includes(verdict);
}

const wordsOf = (test) => [keyOf(test), test.team, test.notRun,
  ...resultsOf(test).flatMap((result) => [result.headline, result.cause, result.facts, result.changes, result.notes])].join(" ");

function show() {
  const [team, verdict, words] = FILTERS.map((id) => byId(id).value);
  const has = (text) => text.toLowerCase().includes(words.trim().toLowerCase());
  const shown = tests.filter((test) => (!team || test.team === team) && (!verdict || matches(test, verdict)) && has(wordsOf(test)));
  nearby.disconnect();
  const focused = document.activeElement.closest("details")?.dataset.key;
  const names = [...new Set(shown.map((test) => test.section))];
  byId("tests").replaceChildren(...names.map((name) => section(name, shown.filter((test) => test.section === name))));
  byId("count").textContent = `${shown.length} of ${tests.length} tests`;
  const [heading, ...totals] = summaries[team].split("; "), keys = new Set(shown.map(keyOf));
  document.querySelector("h1").textContent = heading;
  byId("totals").textContent = [...totals, team && `team ${team}`].filter(Boolean).join("; ");
  for (const node of document.querySelectorAll("[data-team]")) {
    const { team: own, test } = node.dataset; // what is of no one team or test shows for all
    node.hidden = Boolean((team && own && own !== team) || (test && !keys.has(test) && (verdict || !has(node.textContent))));
  }
  for (const node of document.querySelectorAll(".all-teams")) node.hidden = Boolean(team);
  const advised = document.querySelectorAll("#advice li:not([hidden])").length;
  byId("advised").textContent = advised;
  byId("no-advice").hidden = advised > 0;
  const cheaper = [...document.querySelectorAll("#costs tr:not([hidden])")].slice(COSTLIEST), more = byId("all-costs");
  for (const node of cheaper) node.hidden = true;
  if (more) Object.assign(more, { hidden: !cheaper.length, textContent: `Show the other ${cheaper.length}`, onclick() {
    for (const node of cheaper) node.hidden = false;
    more.hidden = true;
    more.previousElementSibling.focus({ preventScroll: true });
  } });
  if (focused) ([...document.querySelectorAll("details")].find((node) => node.dataset.key === focused)?.firstChild ?? byId("find")).focus();
}

function showAddress() {
  for (const id of FILTERS) {
    byId(id).value = address().get(id) ?? "";
    if (byId(id).selectedIndex === -1) byId(id).value = ""; // as for a team that this report does not have
  }
  show();
  const wanted = address().getAll("open").at(-1);
  history.scrollRestoration = wanted ? "manual" : "auto";
  [...document.querySelectorAll("details")].find((node) => node.dataset.key === wanted)?.scrollIntoView();
}

byId("tests").style.setProperty("--nights", dates.length);
byId("legend").append(...Object.values(MARKS).map(([name, mark]) => html("span", {}, html("i", { class: name }, mark), name)));
document.querySelector("search").addEventListener("input", ({ target }) => {
  const isTyping = target.id === "find" && address().has("find"); // Back skips the single letters
  setAddress(target.id, target.value ? [target.value] : [], isTyping && Boolean(target.value));
  show();
});
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault(); // its target would replace the filters in the address
    fill(byId(link.hash.slice(1)), { tabindex: -1 }, []).focus();
  };
}
addEventListener("popstate", showAddress);
showAddress();
