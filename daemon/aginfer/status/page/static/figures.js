// The four headline figures, the waits of each class, and the tiers.
import { drawBar, drawLine, drawStack, timeAxis } from "./charts.js";
import { byId, write, writeList, writeProse } from "./dom.js";
import { CAUSES, TIERS, bytes, compact, counted, duration, orUnknown, percent, whole } from "./format.js";

function load({ load: { ratio, running_turns, held_turns, expected_wait_s, series, peak, is_overloaded }, mode }) {
  const wait = expected_wait_s < 1 ? "" : ` A cold turn waits about ${duration(expected_wait_s)}.`;
  const unmeasured = mode === "observe" ? "Not measured while observing." : "Not measured until the engine reports.";
  const about = ratio === null ? unmeasured : `${counted(running_turns, "turn")} running, ${whole(held_turns)} held.${wait}`;
  const figure = { title: "Load", format: percent, unit: "of capacity", limit: 1 };
  return { ...figure, value: ratio, about, series, peak, isHigh: is_overloaded };
}

function throughput({ throughput: { tokens_per_s, unknown, turns, uncounted_turns, series, peak } }) {
  const uncounted = uncounted_turns ? ` ${whole(uncounted_turns)} gave no usage, so their tokens are left out.` : "";
  const about = `${counted(turns, "turn")} served.${unknown ? ` ${unknown}` : uncounted}`;
  return { title: "Throughput", value: tokens_per_s, format: compact, unit: "output tokens/s", about, series, peak, unknown };
}

function rebuilds({ rebuilds: { share, seconds, token_share, unknown, series, peak } }) {
  const tokens = token_share === null ? "" : `${percent(token_share)} of prompt tokens were computed again. `;
  const time = unknown ?? (share === null ? "No turn was served in this span." : `About ${duration(seconds)} of prefill.`);
  const figure = { title: "Lost to rebuilds", format: percent, unit: "of GPU time", least: 0.1 };
  return { ...figure, value: share, about: tokens + time, series, peak, unknown };
}

function wear({ wear, support }) {
  const figure = { title: "Disk wear", format: bytes, unit: "a day" };
  if (!wear) return { ...figure, value: null, about: support ? "No disk tier is reported." : "", series: [] };
  const where = wear.is_limit_reached ? "at" : "within";
  const limit = wear.limit_bytes_per_day === null ? "No limit is set." : `It is ${where} its limit of ${bytes(wear.limit_bytes_per_day)} a day.`;
  const about = `${bytes(wear.written_bytes)} written so far. ${limit}`;
  return { ...figure, value: wear.bytes_per_day, about, series: wear.series, peak: wear.peak, isHigh: wear.is_limit_reached };
}

function showHeadlines(reading, axis) {
  const figures = [load, throughput, rebuilds, wear].map((describe) => describe(reading));
  writeList(byId("figures"), "figure", figures, (figure) => figure.title, (card, figure) => {
    const [since, peak] = card.querySelector(".axis").children;
    const highest = Math.max(figure.value, figure.peak ?? 0, ...figure.series);
    card.classList.toggle("high", Boolean(figure.isHigh));
    write(card.querySelector("h2"), figure.title);
    write(card.querySelector(".value"), figure.unknown ? "Unknown" : orUnknown(figure.value, figure.format));
    write(card.querySelector(".unit"), figure.value === null ? "" : figure.unit);
    writeProse(card.querySelector(".about"), figure.about);
    write(since, `Last ${duration(axis.seconds)}`);
    write(peak, highest ? `Peak ${figure.format(highest)}` : "");
    drawLine(card.querySelector(".chart"), axis, figure);
  });
}

function showWaits({ classes }, axis) {
  writeList(byId("classes"), "class", classes, (each) => each.name, (row, each) => {
    const [heading, chart, ...cells] = row.cells;
    const texts = [
      duration(each.target_s),
      duration(each.longest_s),
      orUnknown(each.mean_s, duration),
      orUnknown(each.on_time_share, percent),
      whole(each.held),
      orUnknown(each.first_token_s, duration),
    ];
    row.classList.toggle("high", each.is_late);
    write(heading.querySelector("b"), each.name);
    write(heading.querySelector("p"), each.cause ? `Top reason: ${CAUSES[each.cause]}` : "");
    texts.forEach((text, index) => write(cells[index], text));
    drawLine(chart.firstChild, axis, { title: "Longest wait", series: each.series, format: duration, limit: each.target_s });
  });
}

function hits(share, areKnown) {
  if (!areKnown) return "Its hits are not known";
  if (share === null) return "No prompts in this span";
  return `Gave ${percent(share)} of prompt tokens`;
}

function showTiers({ tiers, support, is_current }, axis) {
  byId("memory").hidden = !tiers.length;
  byId("tiers").classList.toggle("stale", !is_current);
  write(byId("caveat"), !is_current ? "as last reported" : support.level === "gated" ? "estimated from replies" : "");
  writeList(byId("tiers"), "tier", tiers, (tier) => tier.name, (card, { name, tokens, hit_share, are_hits_known, series }) => {
    const { capacity, ...layers } = tokens;
    card.classList.add(name);
    write(card.querySelector("h3"), TIERS[name]);
    write(card.querySelector(".use"), `${compact(layers.locked + layers.owned + layers.unowned)} of ${compact(capacity)} tokens`);
    write(card.querySelector(".hits"), hits(hit_share, are_hits_known));
    write(card.querySelector(".promise"), layers.promised ? `${compact(layers.promised)} promised` : "");
    drawBar(card.querySelector(".bar"), layers, capacity);
    drawStack(card.querySelector(".chart"), axis, `${TIERS[name]} use`, series);
  });
}

export function showFigures(reading) {
  const axis = timeAxis(reading);
  for (const show of [showHeadlines, showWaits, showTiers]) show(reading, axis);
}
