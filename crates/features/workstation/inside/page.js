// Runs in the page. `tab.mjs` calls one of the exported functions.

/* exported aim, focusField, read, whenLoaded */

const MAX_CHARACTERS = 20_000
const MAX_CONTROLS = 200
const WAIT_MS = 5000
const MARK = 'data-gabion'
const ROLES = 'button link checkbox radio switch tab menuitem option treeitem textbox combobox'.split(' ')
const CONTROLS = [
  'a[href], button, input, select, textarea, summary, iframe, [onclick], [contenteditable]:not([contenteditable=false])',
  ...ROLES.map((role) => `[role=${role}]`),
].join()
const PRESSED = ['button', 'submit', 'reset', 'image']
const TICKED = ['checkbox', 'radio']
/** Keys would go to one part of these, in an order that depends on the language. */
const PICKED = ['date', 'datetime-local', 'month', 'week', 'time', 'color', 'range']

const squeeze = (text) => (text ?? '').replace(/\s+/g, ' ').trim()
const quote = (text) => JSON.stringify(text.length > 100 ? `${text.slice(0, 100)}...` : text)
const shownText = (element) =>
  squeeze(element.localName === 'input' && PRESSED.includes(element.type) ? element.value : element.innerText)

function isVisible(element) {
  const { width, height } = element.getBoundingClientRect()
  return width > 0 && height > 0 && element.checkVisibility({ visibilityProperty: true })
}

/** It, and the open shadow trees below it. */
function treesOf(root) {
  const shadows = [root, ...root.querySelectorAll('*')].flatMap((element) => element.shadowRoot ?? [])
  return [root, ...shadows.flatMap(treesOf)]
}

const select = (css, trees = treesOf(document)) => trees.flatMap((tree) => [...tree.querySelectorAll(css)])

function labelOf(element) {
  const own = ['select', 'textarea'].includes(element.localName) ? '' : shownText(element)
  const attributes = ['aria-label', 'placeholder', 'title', 'alt'].map((name) => element.getAttribute(name))
  const inner = [element.querySelector('[alt]')?.alt, element.querySelector('[aria-label]')?.ariaLabel]
  return [own, element.labels?.[0]?.innerText, ...attributes, ...inner].map(squeeze).find(Boolean) ?? ''
}

/** Whole matches come before parts, controls before other elements, and inner elements before those around them. */
function withText(words) {
  const wanted = squeeze(words.replace(/^"(.*)"$/, '$1')).toLowerCase()
  if (!wanted) throw new Error('text= needs words after it')
  const controls = select(CONTROLS).filter(isVisible)
  const others = select(':not(html, body)').filter(
    (element) => shownText(element).toLowerCase().includes(wanted) && isVisible(element),
  )
  for (const fits of [(text) => text === wanted, (text) => text.includes(wanted)]) {
    for (const [elements, textOf] of [
      [controls, labelOf],
      [others, shownText],
    ]) {
      const found = elements.filter((element) => fits(textOf(element).toLowerCase()))
      if (found.length > 0) return found.find((element, index) => !element.contains(found[index + 1] ?? null))
    }
  }
}

function withCss(css) {
  try {
    return select(css).find(isVisible)
  } catch {
    throw new Error(`${quote(css)} is not a selector; write CSS, or text=WORDS`)
  }
}

async function locate(selector) {
  const deadline = performance.now() + WAIT_MS
  do {
    const element = selector.startsWith('text=') ? withText(selector.slice('text='.length)) : withCss(selector)
    if (element) return element
    await new Promise((resolve) => setTimeout(resolve, 100))
  } while (performance.now() < deadline)
  throw new Error(`nothing visible matches ${quote(selector)}; read the page for the selectors that it has`)
}

/** One that matches nothing else. An element that has none is marked. */
function selectorOf(element, trees) {
  const byAttribute = (name) =>
    `${CSS.escape(element.localName)}[${name}=${JSON.stringify(element.getAttribute(name))}]`
  const isPlain = (name) => /^[ -~]{1,60}$/.test(element.getAttribute(name) ?? '')
  const choices = [
    ...(isPlain('id') ? [`#${CSS.escape(element.id)}`] : []),
    ...['name', 'aria-label', 'href', MARK].filter(isPlain).map(byAttribute),
  ]
  const own = choices.find((css) => select(css, trees).length === 1)
  if (own) return own
  globalThis.lastMark = (globalThis.lastMark ?? 0) + 1
  element.setAttribute(MARK, globalThis.lastMark)
  return byAttribute(MARK)
}

function stateOf(element) {
  const { localName, type, value } = element
  if (element.matches('a[href]')) return `to ${quote(element.getAttribute('href'))}`
  if (localName === 'iframe') return `of ${quote(element.src)}`
  if (localName === 'select') {
    const options = [...element.options].slice(0, 30).map((option) => quote(option.label))
    return `is ${quote(element.selectedOptions[0]?.label ?? '')} of ${options.join(', ')}`
  }
  if (TICKED.includes(type)) return element.checked ? 'checked' : 'unchecked'
  const hasText = ['input', 'textarea'].includes(localName) && !PRESSED.includes(type) && value
  return hasText ? (type === 'password' ? 'filled' : `has ${quote(value)}`) : ''
}

function kindOf(element) {
  const ofInput = PRESSED.includes(element.type)
    ? 'button'
    : TICKED.includes(element.type)
      ? element.type
      : `${element.type} field`
  const kinds = { a: 'link', input: ofInput, textarea: 'text field', select: 'select', iframe: 'frame' }
  return (
    element.getAttribute('role')?.slice(0, 20) ??
    kinds[element.localName] ??
    (element.isContentEditable ? 'text field' : 'button')
  )
}

async function read(selector) {
  const root = selector === null ? (document.body ?? document.documentElement) : await locate(selector)
  const [trees, below] = [treesOf(document), treesOf(root)]
  const inShadows = below.slice(1).flatMap((tree) => [...tree.children].filter(isVisible))
  const text = [root, ...inShadows]
    .map((element) => element.innerText ?? element.textContent)
    .join('\n')
    .replace(/\n\s*\n/g, '\n\n')
    .trim()
  const controls = [...(root.matches(CONTROLS) ? [root] : []), ...select(CONTROLS, below)].filter(isVisible)
  const describe = (element) => {
    const facts = [
      kindOf(element),
      quote(labelOf(element)),
      stateOf(element),
      element.matches(':disabled') && 'disabled',
    ]
    return `- ${facts.filter(Boolean).join(' ')}: ${selectorOf(element, trees)}`
  }
  const rest = (count, noun) =>
    count > 0 ? [`[${count} more ${noun}; read with a selector for a part of the page]`] : []
  return [
    text.slice(0, MAX_CHARACTERS).toWellFormed(),
    ...rest(text.length - MAX_CHARACTERS, 'characters'),
    ...(controls.length > 0 ? ['\nLinks, buttons and fields, with their selectors:'] : []),
    ...controls.slice(0, MAX_CONTROLS).map(describe),
    ...rest(controls.length - MAX_CONTROLS, 'of them'),
  ].join('\n')
}

/** Scrolls to the element, and returns a point at which a click lands on it. */
async function aim(selector) {
  const element = await locate(selector)
  if (element.matches(':disabled')) throw new Error(`${quote(selector)} is disabled`)
  element.scrollIntoView({ block: 'center', inline: 'center', behavior: 'instant' })
  const middleOf = ({ left, top, right, bottom }) => ({
    x: (Math.max(left, 0) + Math.min(right, innerWidth)) / 2,
    y: (Math.max(top, 0) + Math.min(bottom, innerHeight)) / 2,
  })
  const points = [...element.getClientRects()].map(middleOf)
  const hitAt = ({ x, y }) => element.getRootNode().elementFromPoint(x, y)
  const isOwn = (hit) => element.contains(hit) || hit?.closest('label')?.control === element
  const point = points.find((point) => isOwn(hitAt(point)))
  if (point) return point
  const cover = hitAt(points[0])
  throw new Error(
    `${quote(selector)} is ${cover ? `covered by ${selectorOf(cover, treesOf(document))}` : 'outside the window'}`,
  )
}

function setValue(field, value) {
  field.value = value
  if (field.value !== value) throw new Error(`a ${field.type} field does not take ${quote(value)}`)
  for (const type of ['input', 'change']) field.dispatchEvent(new Event(type, { bubbles: true }))
}

/** Selects what a field has, so that typing replaces it. Returns false if it takes no keys, and has been set. */
async function focusField(selector, text) {
  const found = await locate(selector)
  const field = found.closest('label')?.control ?? found
  const isInput = field.localName === 'input' && ![...PRESSED, ...TICKED, 'file'].includes(field.type)
  if (!isInput && !field.isContentEditable && !['select', 'textarea'].includes(field.localName)) {
    throw new Error(`${quote(selector)} is not a field that takes text; click it, or read the page for its fields`)
  }
  if (field.matches(':disabled') || field.readOnly) throw new Error(`${quote(selector)} is disabled or read-only`)
  field.focus()
  if (field.localName === 'select') {
    const option = [...field.options].find(({ label, value }) => [label, value].includes(text))
    if (!option) throw new Error(`${quote(selector)} has no option ${quote(text)}; it ${stateOf(field)}`)
    setValue(field, option.value)
    return false
  }
  if (PICKED.includes(field.type)) {
    setValue(field, text)
    return false
  }
  if (field.isContentEditable) getSelection().selectAllChildren(field)
  else field.select()
  return true
}

function whenLoaded() {
  return new Promise((resolve) => {
    if (document.readyState === 'complete') resolve()
    addEventListener('load', () => resolve())
    setTimeout(resolve, WAIT_MS)
  })
}
