// Asks the daemon for all that is shown, once a second and whenever the operator chooses something.
import { byId } from "./dom.js";
import { showFigures } from "./figures.js";
import { showHealth, showStatus } from "./health.js";
import { showPrograms } from "./programs.js";
import { refuseToken, token, watchToken } from "./token.js";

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
const query = { span_s: "300", search: "", group: "all", page: 0 };
let polls = 0;
let timer;

async function read() {
  const options = { headers: { "x-aginfer-token": token() }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  try {
    const reply = await fetch(`aginfer/page?${new URLSearchParams(query)}`, options);
    return { status: reply.status, body: await reply.json() };
  } catch {
    return {};
  }
}

function show(reading) {
  main.hidden = byId("spans").hidden = false;
  byId("login").hidden = true;
  query.page = reading.programs.page;
  showHealth(reading);
  showFigures(reading);
  showPrograms(reading.programs, query);
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls;
  const { status, body } = await read();
  if (number !== polls) return;
  if (status === 401) {
    main.hidden = byId("spans").hidden = byId("health").hidden = true;
    return refuseToken();
  }
  timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  main.classList.toggle("stale", status !== 200);
  if (status === 200) show(body);
  else showStatus([UNANSWERED]);
}

function choose(changes) {
  Object.assign(query, changes);
  for (const button of byId("spans").children) button.ariaPressed = button.value === query.span_s;
  for (const button of byId("groups").children) button.ariaPressed = button.value === query.group;
  poll();
}

for (const button of byId("spans").children) button.onclick = () => choose({ span_s: button.value });
for (const button of byId("groups").children) button.onclick = () => choose({ group: button.value, page: 0 });
byId("search").oninput = ({ target }) => choose({ search: target.value, page: 0 });
byId("previous").onclick = () => choose({ page: Math.max(0, query.page - 1) });
byId("next").onclick = () => choose({ page: query.page + 1 });
document.addEventListener("visibilitychange", () => document.hidden || poll());
watchToken(poll);
choose({});
