// Clients choose program ids, so nothing on the page is ever written as markup.

export const byId = (id) => document.getElementById(id);

// Text that is left alone stays selected, so an id can be copied.
export function write(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// What stands between backticks is set as code.
export function writeProse(element, text) {
  if (element.dataset.prose === text) return;
  element.dataset.prose = text;
  const asCode = (part) => Object.assign(document.createElement("code"), { textContent: part });
  element.replaceChildren(...text.split("`").map((part, index) => (index % 2 ? asCode(part) : part)));
}

// Gives `parent` a copy of the template for each item, in order. A copy lasts as long as its key does.
export function writeList(parent, template, items, keyOf, update) {
  const keys = new Set(items.map(keyOf));
  for (const child of [...parent.children]) if (!keys.has(child.dataset.key)) child.remove();
  const kept = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, index) => {
    const child = kept.get(keyOf(item)) ?? byId(template).content.firstElementChild.cloneNode(true);
    child.dataset.key = keyOf(item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
}
