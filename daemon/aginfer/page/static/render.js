// Readings into the document. Clients choose program ids, so nothing here writes markup.
import { TIERS, drawProgram, drawTier, timeAxis } from "./charts.js";

const MAX_ROWS = 80;
const OBSTACLES = {
  no_room: "HBM and DRAM have no room for it",
  hbm_locked: "running requests lock HBM",
  prefill_backlog: "the engine is busy with prefill",
  disk_read: "its KV is coming from disk",
  in_line: "others are ahead of it",
  swap_budget: "rebuilds have used their share of the GPU",
  engine_full: "the engine has all that it can decode",
  class_cap: "its class is at its cap",
  fair_share: "its key has had more than its share",
};

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const percent = new Intl.NumberFormat("en", { style: "percent" }).format;
const byId = (id) => document.getElementById(id);
const tierCards = new Map();
const programRows = new Map();

export function render(readings) {
  const latest = readings.at(-1);
  const axis = timeAxis(readings);
  const hits = hitRates(readings);
  write(byId("reasoning"), latest.states.reasoning ?? 0);
  write(byId("acting"), latest.states.acting ?? 0);
  write(byId("held"), latest.held_requests);
  write(byId("hit-rate"), hits ? percent(Object.values(hits).reduce((sum, rate) => sum + rate)) : "–");
  write(byId("window"), `Last ${Math.round(axis.spanMs / 1000)} s: state above, KV below`);
  renderTiers(axis, latest, hits);
  renderPrograms(axis, readings, latest);
}

// Text that is left alone stays selected, so an id can be copied.
function write(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

function instance(template, parent, instances, key) {
  if (!instances.has(key)) {
    instances.set(key, parent.appendChild(byId(template).content.firstElementChild.cloneNode(true)));
  }
  return instances.get(key);
}

// The engine's counters may start again with a new epoch.
function hitRates(readings) {
  const latest = readings.at(-1);
  const first = readings.find((reading) => reading.epoch === latest.epoch);
  const prompted = latest.prompt_tokens - first.prompt_tokens;
  if (prompted <= 0) return null;
  const rate = (tier) => (latest.tiers[tier].hit_tokens - first.tiers[tier].hit_tokens) / prompted;
  return Object.fromEntries(Object.keys(latest.tiers).map((tier) => [tier, rate(tier)]));
}

function renderTiers(axis, latest, hits) {
  for (const [tier, name] of Object.entries(TIERS)) {
    const usage = latest.tiers[tier];
    if (!usage && !tierCards.has(tier)) continue;
    const card = instance("tier", byId("tiers"), tierCards, tier);
    card.classList.add(tier);
    write(card.querySelector("h3"), name);
    write(card.querySelector(".use"), usage ? `${compact(usage.used_tokens)} of ${compact(usage.capacity_tokens)} tokens` : "–");
    write(card.querySelector(".hits"), hits && usage ? `served ${percent(hits[tier])} of prompt tokens` : "no turns yet");
    card.querySelector("canvas").ariaLabel = `${name} use over time`;
    drawTier(card.querySelector("canvas"), axis, tier);
  }
}

function renderPrograms(axis, readings, latest) {
  const total = Object.values(latest.states).reduce((sum, count) => sum + count, 0);
  const partial = total > latest.programs.size;
  for (const id of latest.programs.keys()) instance("program", byId("programs"), programRows, id);
  for (const [id, row] of programRows) {
    const crowded = programRows.size > MAX_ROWS;
    if (latest.programs.has(id) || (!crowded && readings.some((reading) => reading.programs.has(id)))) continue;
    row.remove();
    programRows.delete(id);
  }
  for (const [id, row] of programRows) {
    const program = latest.programs.get(id);
    row.className = program?.state ?? "gone";
    write(row.querySelector(".id"), id);
    row.querySelector(".id").title = id;
    write(row.querySelector(".tokens"), program ? compact(program.tokens) : "");
    write(row.querySelector(".now"), program ? describe(program) : partial ? "Less active, or ended" : "Ended");
    row.querySelector("canvas").ariaLabel = "state and KV over time";
    drawProgram(row.querySelector("canvas"), axis, id);
  }
  write(byId("shown"), partial ? `the most active of ${total.toLocaleString("en")}` : "");
  byId("empty").hidden = programRows.size > 0;
}

function describe(program) {
  if (program.state === "paused") {
    return `Held ${Math.round(program.held_s)} s: ${OBSTACLES[program.held_for] ?? "its KV is not in memory"}`;
  }
  const state = program.state[0].toUpperCase() + program.state.slice(1);
  if (program.rewrites) return `${state}; rewrote its prompt, which defeats the cache`;
  if (!program.kv_tokens) return state;
  const places = Object.keys(TIERS).filter((tier) => program.kv_tokens[tier]);
  const where = places.map((tier) => `${tier === "disk" ? "on" : "in"} ${TIERS[tier]}`).join(" and ");
  return `${state}, ${where ? `KV ${where}` : "no KV cached"}`;
}
