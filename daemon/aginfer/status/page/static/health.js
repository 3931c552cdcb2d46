// Whether all is well, the level of support, and the next steps.
import { byId, write, writeList, writeProse } from "./dom.js";
import { duration, sentence } from "./format.js";

const LEVELS = {
  managed: "Admits turns, orders evictions and moves KV.",
  hinted: "Admits turns and orders evictions.",
  gated: "Only admits turns.",
};

function writeNotices(list, notices) {
  writeList(list, "notice", notices, (notice) => notice.title, (item, { title, detail, tone }) => {
    item.className = tone;
    writeProse(item.querySelector("h3"), title);
    writeProse(item.querySelector("p"), detail);
  });
}

export function showStatus(notices) {
  const [{ title, tone }] = notices;
  writeNotices(byId("status"), notices);
  byId("status").querySelector("h3").role = "status";
  byId("health").hidden = false;
  byId("health").dataset.tone = tone;
  document.title = tone === "good" ? "aginfer" : `${title} · aginfer`;
}

export function showHealth({ status, support, next_steps, age_s }) {
  showStatus(status);
  write(byId("uptime"), `Daemon up for ${duration(age_s)}`);
  writeNotices(byId("steps"), next_steps);
  byId("advice").hidden = !next_steps.length;
  byId("level").hidden = !support;
  if (!support) return;
  const reason = support.reason && ` ${sentence(support.reason)}.`;
  write(byId("level").querySelector("b"), `Level: ${support.level}`);
  writeProse(byId("level").querySelector("span"), LEVELS[support.level] + reason);
}
