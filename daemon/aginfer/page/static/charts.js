export const TIERS = { hbm: "HBM", dram: "DRAM", disk: "disk" };

const SHORTEST_SPAN_MS = 30_000;
// Browsers slow a hidden tab's timers. Time with no reading is left blank rather than guessed.
const LONGEST_STEP_MS = 2500;
const LAYERS = { used_tokens: 0.18, live_tokens: 0.45, locked_tokens: 1 };

// Each reading stands for the time since the one before, as shares of the chart's width.
export function timeAxis(readings) {
  const now = readings.at(-1).at;
  const spanMs = Math.max(SHORTEST_SPAN_MS, now - readings[0].at);
  const share = (at) => 1 - (now - at) / spanMs;
  const steps = readings.slice(1).map((reading, index) => ({
    reading,
    from: share(Math.max(readings[index].at, reading.at - LONGEST_STEP_MS)),
    to: share(reading.at),
  }));
  const style = getComputedStyle(document.documentElement);
  const names = ["line", "reasoning", "acting", "paused", ...Object.keys(TIERS)];
  const colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  return { spanMs, steps, colours: { ...colours, ended: colours.line } };
}

// Clears a canvas, and returns a function that fills a box given in shares. Whole pixels leave no seams.
function painter(canvas, colours) {
  const width = (canvas.width = Math.round(canvas.clientWidth * devicePixelRatio));
  const height = (canvas.height = Math.round(canvas.clientHeight * devicePixelRatio));
  const context = canvas.getContext("2d");
  return ({ from, to }, top, bottom, colour, alpha = 1) => {
    const [x, y] = [Math.round(from * width), Math.round(top * height)];
    context.fillStyle = colours[colour];
    context.globalAlpha = alpha;
    context.fillRect(x, y, Math.round(to * width) - x, Math.round(bottom * height) - y);
  };
}

export function drawTier(canvas, axis, tier) {
  const fill = painter(canvas, axis.colours);
  fill({ from: 0, to: 1 }, 0, 1, "line", 0.3);
  for (const step of axis.steps) {
    const usage = step.reading.tiers[tier];
    if (!usage) continue;
    for (const [field, alpha] of Object.entries(LAYERS)) {
      fill(step, 1 - usage[field] / usage.capacity_tokens, 1, tier, alpha);
    }
  }
}

export function drawProgram(canvas, axis, id) {
  const fill = painter(canvas, axis.colours);
  for (const step of axis.steps) {
    const program = step.reading.programs.get(id);
    if (!program) continue;
    fill(step, 0, 0.5, program.state);
    const kv = program.kv_tokens ?? {};
    const whole = Math.max(1, program.tokens, Object.values(kv).reduce((sum, tokens) => sum + tokens, 0));
    let top = 0.6;
    for (const tier of Object.keys(TIERS).filter((tier) => kv[tier])) {
      const bottom = top + (0.4 * kv[tier]) / whole;
      fill(step, top, bottom, tier, 0.8);
      top = bottom;
    }
  }
}
