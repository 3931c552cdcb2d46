// Asks the daemon for all that is shown, once a second and whenever the operator chooses something.
import { byId } from "./dom.js";
import { showEstimates } from "./estimates.js";
import { showFigures } from "./figures.js";
import { showHealth, showStatus } from "./health.js";
import { showPrograms } from "./programs.js";
import { refuseToken, token, watchToken } from "./token.js";
import { MOST_TURNS, showTurns } from "./turns.js";

const POLL_MS = 1000;
// A tab that is out of sight shows only its title.
const HIDDEN_POLL_MS = 15_000;
const TIMEOUT_MS = 5000;
const UNANSWERED = {
  title: "The daemon is not answering",
  detail: "This page keeps trying. What it shows is from the last answer.",
  tone: "bad",
};

const main = document.querySelector("main");
const DEFAULTS = { span_s: "300", search: "", class_name: "", group: "all", page: 0, turn: "" };
// What the operator has chosen is kept in the address, so that it outlasts a reload and can be sent to others.
const given = [...new URLSearchParams(location.search)].filter(([name]) => Object.hasOwn(DEFAULTS, name));
const query = { ...DEFAULTS, ...Object.fromEntries(given) };
let polls = 0;
let timer;

async function read(route, parameters) {
  const options = { headers: { "x-aginfer-token": token() }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  try {
    const reply = await fetch(`aginfer/${route}?${new URLSearchParams(parameters)}`, options);
    return { status: reply.status, body: await reply.json() };
  } catch {
    return {};
  }
}

function findTurns(programId) {
  choose({ turn: programId });
  byId("lookup").scrollIntoView({ block: "nearest" });
}

function show(reading) {
  main.hidden = byId("spans").hidden = false;
  byId("login").hidden = true;
  query.page = reading.programs.page;
  showHealth(reading);
  showEstimates(reading);
  showFigures(reading);
  showPrograms(reading, query, findTurns);
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls;
  const { turn, ...choices } = query;
  const [{ status, body }, found] = await Promise.all([
    read("page", choices),
    turn.trim() && read("turns", { q: turn.trim(), limit: MOST_TURNS }),
  ]);
  if (number !== polls) return;
  // Only an address that was edited by hand is refused.
  if (status === 400 && location.search) return choose(DEFAULTS);
  if (status === 401) {
    main.hidden = byId("spans").hidden = byId("health").hidden = true;
    return refuseToken();
  }
  timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  main.classList.toggle("stale", status !== 200);
  if (status === 200) show(body);
  else showStatus([UNANSWERED]);
  if (status === 200) showTurns(found);
}

function choose(changes) {
  Object.assign(query, changes);
  const address = new URL(location);
  address.search = new URLSearchParams(Object.entries(query).filter(([name, value]) => value !== DEFAULTS[name]));
  history.replaceState(null, "", address);
  for (const name of ["search", "turn"]) if (byId(name).value !== query[name]) byId(name).value = query[name];
  for (const button of byId("spans").children) button.ariaPressed = button.value === query.span_s;
  for (const button of byId("groups").children) button.ariaPressed = button.value === query.group;
  poll();
}

for (const button of byId("spans").children) button.onclick = () => choose({ span_s: button.value });
for (const button of byId("groups").children) button.onclick = () => choose({ group: button.value, page: 0 });
byId("search").oninput = ({ target }) => choose({ search: target.value, page: 0 });
byId("class-filter").onchange = ({ target }) => choose({ class_name: target.value, page: 0 });
byId("turn").oninput = ({ target }) => choose({ turn: target.value });
byId("previous").onclick = () => choose({ page: Math.max(0, query.page - 1) });
byId("next").onclick = () => choose({ page: query.page + 1 });
document.addEventListener("visibilitychange", () => document.hidden || poll());
watchToken(poll);
choose({});
