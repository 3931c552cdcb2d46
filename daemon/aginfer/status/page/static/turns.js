// The recent turns that have a request id, or are of a program.
import { byId, write, writeList } from "./dom.js";
import { CAUSES, TIERS, compact, decoded, duration, sentence } from "./format.js";

export const MOST_TURNS = 20;
const LEAST_S = 0.005;
const NONE = "No recent turn has this request id or program. It must match in full.";
const FAILED = "The daemon did not answer this search. This page keeps trying.";

const joined = (separator, ...parts) => parts.filter(Boolean).join(separator);
const told = (value, describe) => value !== null && describe(value);

function request({ id, client_request_id, program, class: className, rank, timestamp }) {
  const time = new Date(timestamp).toLocaleTimeString();
  return [id, joined(" · ", time, told(program, decoded), className, told(rank, () => `rank ${rank}`), client_request_id)];
}

function outcome({ outcome: word, duration_s, cause, status }) {
  const verb = word === "held" || word === "running" ? "for" : "after";
  return [`${sentence(word)} ${verb} ${duration(duration_s)}`, joined(" · ", cause && sentence(cause), status && status !== 200 && `status ${status}`)];
}

function wait({ held_s, held_for, first_token_s }) {
  const reasons = Object.entries(held_for).filter(([, seconds]) => seconds >= LEAST_S).sort(([, one], [, other]) => other - one);
  return [
    joined(", ", reasons.length ? `Held ${duration(held_s)}` : "Not held", told(first_token_s, (s) => `first token after ${duration(s)}`)),
    joined("; ", ...reasons.map(([cause, seconds]) => `${duration(seconds)}: ${CAUSES[cause]}`)),
  ];
}

function tokens({ prompt_tokens, output_tokens, cached_tokens, tier_tokens, recomputed_tokens, rebuild_s }) {
  const tiers = Object.keys(TIERS).filter((tier) => tier_tokens?.[tier]);
  const found = joined(", ", ...tiers.map((tier) => `${compact(tier_tokens[tier])} from ${TIERS[tier]}`));
  const rebuilt = recomputed_tokens && `${compact(recomputed_tokens)} rebuilt${rebuild_s >= LEAST_S ? ` in about ${duration(rebuild_s)}` : ""}`;
  return [
    joined(", ", told(prompt_tokens, (count) => `${compact(count)} in`), told(output_tokens, (count) => `${compact(count)} out`)),
    joined(", ", found || told(cached_tokens, (count) => `${compact(count)} cached`), rebuilt),
  ];
}

// With no reply, nothing was searched for. One with no list has failed.
export function showTurns(reply) {
  const turns = reply?.body?.turns;
  byId("found").hidden = !reply;
  writeList(byId("turns"), "record", turns ?? [], (turn) => turn.id, (row, turn) => {
    row.className = turn.outcome;
    [request, outcome, wait, tokens].forEach((describe, column) => {
      describe(turn).forEach((text, line) => write(row.cells[column].children[line], text));
    });
  });
  write(byId("no-turns"), !turns ? FAILED : turns.length ? "" : NONE);
}
