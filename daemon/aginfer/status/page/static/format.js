const numbers = (options) => new Intl.NumberFormat("en", options).format;
const short = numbers({ maximumSignificantDigits: 3 });

export const UNKNOWN = "–";
export const TIERS = { hbm: "HBM", dram: "DRAM", disk: "Disk" };

export const whole = numbers({ maximumFractionDigits: 0 });
export const compact = numbers({ notation: "compact", maximumFractionDigits: 1 });
export const percent = numbers({ style: "percent" });
export const orUnknown = (value, format) => (value === null ? UNKNOWN : format(value));
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);

// What is not percent-encoded text stands for itself.
export function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// A count of small units, in two units: 150 s is 2 min 30 s.
function sixtieths(count, large, small) {
  return `${whole(Math.floor(count / 60))} ${large}${count % 60 ? ` ${count % 60} ${small}` : ""}`;
}

export function duration(seconds) {
  const rounded = Math.round(seconds);
  if (seconds < 10) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))} s`;
  if (rounded < 120) return `${rounded} s`;
  return rounded < 3600 ? sixtieths(rounded, "min", "s") : sixtieths(Math.round(seconds / 60), "h", "min");
}

export function bytes(count) {
  const power = Math.max(2, Math.min(5, Math.floor(Math.log10(count) / 3)));
  return `${short(count / 1000 ** power)} ${"MGTP"[power - 2]}B`;
}

// Why a turn has had no token yet.
export const CAUSES = {
  no_room: "HBM and DRAM have no room for it",
  hbm_locked: "running turns lock HBM",
  prefill_backlog: "the engine is busy with prefill",
  disk_read: "its KV is coming from disk",
  in_line: "other cold turns are ahead of it",
  swap_budget: "rebuilds have used their share of the GPU",
  engine_full: "the engine has all that it can decode",
  no_state: "the engine is not answering",
  class_cap: "its class is at its cap",
  fair_share: "its misses are spaced out, to leave GPU time for other classes or keys",
  in_engine: "the engine has it queued, or is prefilling it",
};
