// The page's two answers: what aginfer saves, and how many more agents fit.
import { byId, write, writeList, writeProse } from "./dom.js";
import { duration, percent, whole } from "./format.js";

// A few agents say little about a great many.
const FURTHEST = 10;

const agents = (count) => (Math.round(count) === 1 ? "agent" : "agents");

function saving({ gain, rebuild_share }, isActive) {
  const times = gain.toFixed(1);
  const other = isActive ? "With stock SGLang in the same memory, first come first served" : "With scheduling on";
  const caveat = isActive ? " Its other queue orders may do better." : "";
  const about = `${other}, rebuilds would take about ${percent(rebuild_share)} of GPU time.${caveat}`;
  if (times === "1.0") return { value: "Nothing yet", unit: "by estimate", about: `Output would be about the same. ${about}` };
  return { value: `${times}×`, unit: `the output${isActive ? " of stock" : ""}, by estimate`, about };
}

function room({ agents: present, most_agents, longest_target_s }, isActive, isOverloaded) {
  const now = Math.max(1, Math.round(present));
  const [most, over] = most_agents > FURTHEST * now ? [FURTHEST * now, "over "] : [Math.round(most_agents), ""];
  const [count, fit] = [Math.abs(most - now), isActive ? "fit" : "would fit"];
  const unit = most < now ? `${agents(count)} too many, by estimate` : `more ${agents(count)}, by estimate`;
  const [target, caveat] = longest_target_s === null
    ? ["the target wait", ""]
    : [`the longest target in use, ${duration(longest_target_s)}`, " A class with a shorter one may be late sooner."];
  const about = `With about ${whole(now)} at work, ${over}${whole(most)} like them ${fit}${isActive ? "" : " under aginfer"} within ${target}.${caveat}`;
  return { value: `${whole(count)}${over && "+"}`, unit, about, isHigh: most < now && isOverloaded };
}

export function showEstimates({ estimates, estimates_unknown, mode, load }) {
  const isActive = mode === "active";
  const cards = [
    [isActive ? "What aginfer saves" : "What aginfer would save", saving],
    ["Room for more agents", room],
  ];
  writeList(byId("estimates"), "estimate", cards, ([title]) => title, (card, [title, describe]) => {
    const { value, unit, about, isHigh } = estimates ? describe(estimates, isActive, load.is_overloaded) : { value: "Unknown", unit: "", about: estimates_unknown };
    card.classList.toggle("known", Boolean(estimates));
    card.classList.toggle("high", Boolean(isHigh));
    write(card.querySelector("h2"), title);
    write(card.querySelector(".value"), value);
    write(card.querySelector(".unit"), unit);
    writeProse(card.querySelector(".about"), about);
  });
}
