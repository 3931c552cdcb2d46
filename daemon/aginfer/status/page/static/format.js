const numbers = (options) => new Intl.NumberFormat("en", options).format;
const short = numbers({ maximumSignificantDigits: 3 });

export const UNKNOWN = "–";
export const TIERS = { hbm: "HBM", dram: "DRAM", disk: "Disk" };

export const whole = numbers({ maximumFractionDigits: 0 });
export const compact = numbers({ notation: "compact", maximumFractionDigits: 1 });
export const percent = numbers({ style: "percent" });
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1);

export function duration(seconds) {
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 120) return `${whole(seconds)} s`;
  return seconds < 7200 ? `${whole(seconds / 60)} min` : `${whole(seconds / 3600)} h`;
}

export function bytes(count) {
  const power = Math.max(2, Math.min(5, Math.floor(Math.log10(count) / 3)));
  return `${short(count / 1000 ** power)} ${"MGTP"[power - 2]}B`;
}

// Why a turn is held.
export const OBSTACLES = {
  no_room: "HBM and DRAM have no room for it",
  hbm_locked: "running turns lock HBM",
  prefill_backlog: "the engine is busy with prefill",
  disk_read: "its KV is coming from disk",
  in_line: "others are ahead of it",
  swap_budget: "rebuilds have used their share of the GPU",
  engine_full: "the engine has all that it can decode",
  no_state: "the daemon has yet to hear from the engine",
  class_cap: "its class is at its cap",
  fair_share: "its key's misses are spaced out, to leave time for other keys",
};
