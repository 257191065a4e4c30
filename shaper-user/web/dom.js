// Builds elements, and brings those on the screen up to date. Strings only ever become text.

const SVG = new Set(["svg", "path"]);
const HANDLERS = [
  "onclick",
  "oninput",
  "onsubmit",
  "onkeydown",
  "onpointermove",
  "onpointerleave",
  "onfocus",
  "onblur",
  "onmousedown",
];

/**
 * @param {string} tag With its classes, as in `p.notice.bad`.
 * @param {Record<string, unknown> | null} [properties] Attributes, and handlers such as `onclick`.
 * @param {Child[]} children
 * @returns {HTMLElement}
 */
export function h(tag, properties, ...children) {
  const [name = "div", ...classes] = tag.split(".").filter(Boolean);
  const element = /** @type {HTMLElement} */ (
    SVG.has(name) ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name)
  );
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (HANDLERS.includes(key)) Reflect.set(element, key, value);
    else if (value != null && value !== false) setAttribute(element, key, value === true ? "" : String(value));
  }
  element.append(...nodes(children));
  return element;
}

/**
 * Changes only what differs, so that focus, selection and scrolling stay as they are.
 * @param {Element} parent
 * @param {Child} children
 */
export function render(parent, children) {
  const [before, after] = [[...parent.childNodes], nodes(children)];
  for (const [place, node] of after.entries()) {
    const old = before[place];
    if (old) update(old, node);
    else parent.append(node);
  }
  for (const old of before.slice(after.length)) old.remove();
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * What is left out holds its place, so that its neighbours keep their elements when it appears.
 * @param {Child} child
 * @returns {Node[]}
 */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child == null || child === false) return [new Comment()];
  return [child instanceof Node ? child : new Text(String(child))];
}

/**
 * @param {ChildNode} old
 * @param {Node} node
 */
function update(old, node) {
  if (old.nodeName !== node.nodeName) return old.replaceWith(node);
  if (!(old instanceof Element && node instanceof Element)) {
    if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(node, name));
  render(old, [...node.childNodes]);
}

/**
 * @param {Element} element
 * @param {string} name
 * @param {string} value
 */
function setAttribute(element, name, value) {
  // The content security policy allows styles only this way.
  if (name === "style") /** @type {HTMLElement} */ (element).style.cssText = value;
  else element.setAttribute(name, value);
}
