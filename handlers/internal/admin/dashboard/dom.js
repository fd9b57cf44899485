// The only way in which the page makes elements. Strings become text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

export function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export const pill = (tone, text) => element("span", `pill ${tone}`, text);
export const problem = (text) => text && element("p", "problem", text);
export const row = (name, badge, ...below) => element("li", "", element("code", "", name), badge, ...below);

// note isolates each fact, so that a right-to-left mark in one cannot reverse the others.
export const note = (...facts) =>
  element("p", "muted", ...facts.filter(Boolean).flatMap((fact, i) => [i > 0 && " · ", element("bdi", "", fact)]));

// fill replaces only the rows that changed, so that a selection outlasts a refresh.
export function fill(list, rows, whenEmpty) {
  if (rows.length === 0) rows = [element("li", "", note(whenEmpty))];
  rows.forEach((next, i) => {
    const shown = list.children[i];
    if (!shown) list.append(next);
    else if (!shown.isEqualNode(next)) shown.replaceWith(next);
  });
  while (list.children.length > rows.length) list.lastChild.remove();
}
