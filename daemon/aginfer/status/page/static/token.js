// The daemon's token lasts as long as the tab. It comes from the link, the form, or another tab that is open.
import { byId, write } from "./dom.js";
import { decoded } from "./format.js";

const KEY = "aginfer-token";
const tabs = new BroadcastChannel(KEY);

export const token = () => sessionStorage.getItem(KEY) ?? "";

// The token is the whole rest of the link. It is no form, so a plus sign stands for itself.
function tokenInLink(text) {
  const [, given] = text.match(/#token=(.+)/) ?? [];
  return given && decoded(given);
}

function keep(offered) {
  const fitsInHeader = /^[ -~]+$/.test(offered);
  if (fitsInHeader) sessionStorage.setItem(KEY, offered);
  return fitsInHeader;
}

export function refuseToken() {
  write(byId("denial"), token() && "That is not this daemon's token. Run `aginfer token` on its host, as its user.");
  byId("login").hidden = false;
  byId("token").focus();
  tabs.postMessage(null);
}

export function watchToken(onChange) {
  // A fragment reaches no server and no access log.
  const takeFromAddress = () => {
    const offered = tokenInLink(location.hash);
    if (offered) history.replaceState(null, "", location.pathname + location.search);
    return offered && keep(offered);
  };
  takeFromAddress();
  addEventListener("hashchange", () => takeFromAddress() && onChange());
  tabs.onmessage = ({ data: offered }) => {
    const isAccepted = byId("login").hidden;
    if (offered === null && isAccepted && token()) tabs.postMessage(token());
    else if (offered && !isAccepted && offered !== token() && keep(offered)) onChange();
  };
  byId("login").onsubmit = (event) => {
    const text = byId("token").value.trim();
    event.preventDefault();
    event.target.reset();
    if (keep(tokenInLink(text) ?? text)) onChange();
    else write(byId("denial"), "A token has only ASCII letters, digits and punctuation.");
  };
}
