// One page of programs. The daemon has searched and ordered them.
import { drawBar, drawTimeline } from "./charts.js";
import { byId, write, writeList } from "./dom.js";
import { CAUSES, TIERS, compact, counted, duration, sentence, whole } from "./format.js";

const STATES = {
  held: ({ for_s, held_for }) => [`Held ${duration(for_s)}`, CAUSES[held_for] ?? "the gate has yet to look at it"],
  running: ({ for_s }) => ["Running", `for ${duration(for_s)}`],
  idle: ({ for_s }) => ["Idle", `for ${duration(for_s)}`],
  failed: ({ for_s }) => ["Failed", `${duration(for_s)} ago`],
  adopted: () => ["Cached", "no turn since the daemon started"],
  ended: () => ["Ended", "its last turn is finishing"],
};

function whereKvIs(kv) {
  if (!kv) return "Not known";
  const tiers = Object.keys(TIERS).filter((tier) => kv[tier]);
  return tiers.map((tier) => `${TIERS[tier]} ${compact(kv[tier])}`).join(", ") || "None cached";
}

function showRow(row, program, timelineS, findTurns) {
  const [state, why] = STATES[program.state](program);
  const kv = Object.fromEntries(Object.keys(TIERS).map((tier) => [tier, program.kv_tokens?.[tier] ?? 0]));
  const about = [
    program.class !== "default" && program.class,
    `${compact(program.tokens)} tokens`,
    program.open_turns > 1 && `${whole(program.open_turns)} open`,
  ];
  row.className = program.state;
  write(row.querySelector(".id"), program.name);
  write(row.querySelector(".about span"), about.filter(Boolean).join(" · "));
  write(row.querySelector(".about button"), counted(program.turns, "turn"));
  row.querySelector(".about button").onclick = () => findTurns(program.id);
  write(row.querySelector(".state"), state);
  write(row.querySelector(".why"), why);
  write(row.querySelector(".note"), program.note ? sentence(program.note) : "");
  write(row.querySelector(".kv"), whereKvIs(program.kv_tokens));
  drawTimeline(row.querySelector(".timeline"), program.timeline, timelineS);
  drawBar(row.querySelector(".bar"), kv, Math.max(program.tokens, kv.hbm + kv.dram + kv.disk));
}

// A class that the address names stays on offer, even if the daemon has no such class.
function showClassFilter(classes, chosen) {
  const names = [...new Set(["", ...classes.map((each) => each.name), chosen])];
  writeList(byId("class-filter"), "option", names, (name) => name, (option, name) => {
    option.value = name;
    write(option, name || "All classes");
  });
  if (byId("class-filter").value !== chosen) byId("class-filter").value = chosen;
  byId("class-filter").hidden = classes.length < 2 && !chosen;
}

export function showPrograms({ programs, classes }, { search, group, class_name }, findTurns) {
  const { rows, counts, page, page_rows, timeline_s } = programs;
  const [before, total] = [page * page_rows, counts[group]];
  const none = search || class_name || group !== "all" ? "No program matches." : "No programs yet. Point an agent's base URL at this address.";
  const update = (row, program) => showRow(row, program, timeline_s, findTurns);
  writeList(byId("programs"), "program", rows, (program) => program.id, update);
  showClassFilter(classes, class_name);
  for (const button of byId("groups").children) write(button.lastChild, whole(counts[button.value]));
  write(byId("timeline-span"), `Last ${duration(timeline_s)}`);
  write(byId("empty"), rows.length ? "" : none);
  write(byId("shown"), `${whole(before + 1)} to ${whole(before + rows.length)} of ${whole(total)}`);
  byId("pager").hidden = total <= page_rows;
  byId("previous").disabled = page === 0;
  byId("next").disabled = before + rows.length >= total;
}
