// All text reaches the page through here, as text nodes with control and bidirectional characters spelled out.

/** @typedef {Node | string | number | false | null | undefined} Child */

// The characters that the command line escapes too.
const UNSAFE = /([\p{Cc}\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]+)/u
/** @type {Record<string, string>} */
const NAMED = { '\n': '\\n', '\r': '\\r', '\t': '\\t' }

/** @param {string} characters */
function spell(characters) {
  return Array.from(characters, (one) => NAMED[one] ?? `\\u{${one.codePointAt(0)?.toString(16)}}`).join('')
}

/** For an attribute, which cannot hold elements. @param {string} text */
export function escaped(text) {
  return text.split(UNSAFE).map((part, place) => (place % 2 ? spell(part) : part)).join('')
}

/** Replaces what is in an element. @template {Element} T @param {T} parent @param {...(Child | Child[])} children */
export function fill(parent, ...children) {
  parent.replaceChildren()
  for (const child of children.flat()) {
    if (child instanceof Node) parent.append(child)
    else if (typeof child === 'string' || typeof child === 'number') {
      String(child).split(UNSAFE).forEach((part, place) => parent.append(place % 2 ? el('span.escape', spell(part)) : part))
    }
  }
  return parent
}

/** @param {string} selector Such as `span.note.warning`; never from a sandbox. @param {...(Child | Child[])} children */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split('.')
  const element = document.createElement(tag)
  element.classList.add(...classes)
  return fill(element, ...children)
}

/** Text whose tabs and line ends are meant. @param {string} text @returns {Child[]} */
export function preformatted(text) {
  return text.split(/(\r?\n|\t)/).map((part, place) => (place % 2 ? new Text(part) : part))
}

/** @param {string} selector @param {string} label @param {() => unknown} action */
export function button(selector, label, action) {
  const element = el(selector, label)
  element.addEventListener('click', action)
  return element
}

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id)
  if (!element) throw new Error(`the page has no #${id}`)
  return element
}

/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap()

/**
 * Fills an element only if what it shows has changed, which spares the focus and any selected text.
 * @param {Element} parent @param {unknown} data @param {() => Child[]} draw
 */
export function update(parent, data, draw) {
  const key = JSON.stringify(data)
  if (drawn.get(parent) !== key) fill(parent, draw())
  drawn.set(parent, key)
}

/** @param {Element} toggle */
export function isPressed(toggle) {
  return toggle.ariaPressed === 'true'
}
