// Keeps the list of sandboxes fresh, and shows one view of the chosen one.

import { Poll, call } from './api.js'
import { Blocked } from './blocked.js'
import { Changes } from './changes.js'
import { byId, escaped, update } from './dom.js'
import { dismissAll, explain } from './notices.js'
import { Sidebar } from './sidebar.js'
import { Summary } from './summary.js'
import { Terminal } from './terminal.js'
import { Timeline } from './timeline.js'

const PAUSE = 1500

const refresh = () => listing.now()
const sidebar = new Sidebar(draw)
const summary = new Summary(refresh)
const views = { timeline: new Timeline(), blocked: new Blocked(), changes: new Changes(refresh), terminal: new Terminal() }
const names = /** @type {(keyof typeof views)[]} */ (Object.keys(views))
let current = names.find((name) => name === sessionStorage.getItem('view')) ?? names[0]

function draw() {
  const sandbox = sidebar.chosen
  byId('welcome').hidden = !!sandbox
  byId('sandbox').hidden = !sandbox
  document.title = sandbox ? `${escaped(sandbox.name)} · Gabion` : 'Gabion'
  for (const name of names) {
    const isShown = name === current
    Object.assign(byId(`tab-${name}`), { ariaSelected: String(isShown), tabIndex: isShown ? 0 : -1 })
    byId(name).hidden = !isShown
    if (!isShown || !sandbox) views[name].hide()
  }
  if (!sandbox) return
  summary.draw(sandbox)
  byId('changes-mark').hidden = !sandbox.unapplied
  views.blocked.watch(sandbox)
  views[current].show(sandbox)
}

/** @param {keyof typeof views} name */
function open(name) {
  current = name
  sessionStorage.setItem('view', name)
  draw()
}

/** @param {keyof typeof views} name */
function enter(name) {
  open(name)
  views[name].focus()
}

/** @param {unknown} [error] */
function showTrouble(error) {
  byId('trouble').hidden = !error
  update(byId('trouble'), String(error), () => (error ? explain(error) : []))
}

const listing = new Poll(async (signal) => {
  sidebar.setSandboxes(await call('sandboxes', {}, signal))
  showTrouble()
  draw()
  return PAUSE
}, showTrouble)

new Poll(async (signal) => {
  const usage = await call('usage', {}, signal)
  sidebar.setUsage(usage)
  summary.setUsage(usage)
  if (sidebar.chosen) summary.draw(sidebar.chosen)
  return PAUSE
}, showTrouble)

names.forEach((name) => byId(`tab-${name}`).addEventListener('click', () => enter(name)))
byId('tabs').addEventListener('keydown', ({ key }) => {
  const step = { ArrowLeft: names.length - 1, ArrowRight: 1 }[key]
  if (!step) return
  open(names[(names.indexOf(current) + step) % names.length])
  byId(`tab-${current}`).focus()
})

const help = /** @type {HTMLDialogElement} */ (byId('help'))
byId('show-help').addEventListener('click', () => help.showModal())
byId('close-help').addEventListener('click', () => help.close())

/** @param {string} id */
const inChanges = (id) => () => current === 'changes' && byId(id).click()
/** @type {Record<string, () => unknown>} */
const SHORTCUTS = {
  ...Object.fromEntries(names.map((name, place) => [place + 1, () => enter(name)])),
  '[': () => sidebar.step(-1),
  ']': () => sidebar.step(1),
  '/': () => {
    open('timeline')
    byId('search').focus()
  },
  t: () => {
    enter('timeline')
    byId('as-tree').click()
  },
  a: inChanges('apply'),
  u: inChanges('undo'),
  r: inChanges('refresh'),
  '?': () => help.showModal(),
  Escape: dismissAll,
}

addEventListener('keydown', (event) => {
  const isTaken = /** @type {Element} */ (event.target).closest('input, textarea') || document.querySelector('dialog[open]')
  const isChord = (event.ctrlKey || event.altKey || event.metaKey) && !event.getModifierState('AltGraph')
  if (isTaken || isChord || !Object.hasOwn(SHORTCUTS, event.key)) return
  event.preventDefault()
  SHORTCUTS[event.key]()
})
