// The sandboxes, each child under its parent.

import { byId, el, fill } from './dom.js'
import { ago, baseName, size } from './format.js'
import { List } from './list.js'

/**
 * As `gabion ls --json` has it. One that is damaged or removed has little more than a name and a state.
 * @typedef {object} Sandbox
 * @property {string} name
 * @property {string} state
 * @property {string} [id]
 * @property {string} [parent]
 * @property {string} [created]
 * @property {string} [ended]
 * @property {string} [workspace]
 * @property {string} [workspace_mode]
 * @property {string} [isolation]
 * @property {string | null} [image]
 * @property {string[]} [command]
 * @property {number | null} [exit_code]
 * @property {boolean} [lasting]
 * @property {boolean | null} [unapplied]
 */

/**
 * As `gabion stats --json` has it.
 * @typedef {{name: string, cpu_percent: number, memory_bytes: number, pids: number, disk_bytes: number, limits: Record<string, number | null> | null}} Usage
 */

const DEEPEST_INDENT = 6

/** @param {Sandbox} sandbox */
export function isUp({ state }) {
  return state === 'running' || state === 'paused'
}

/** @param {Sandbox} sandbox */
export function stateDot({ state }) {
  return el(['running', 'paused', 'removed'].includes(state) ? `span.dot.${state}` : 'span.dot')
}

/** Those that are up come first. @param {Sandbox[]} sandboxes */
function outline(sandboxes) {
  const sorted = [...sandboxes.filter(isUp), ...sandboxes.filter((sandbox) => !isUp(sandbox))]
  const names = new Set(sorted.filter(({ state }) => state !== 'removed').map(({ name }) => name))
  /** @type {Map<Sandbox, number>} */
  const depths = new Map()
  const add = (/** @type {Sandbox} */ sandbox, /** @type {number} */ depth) => {
    if (depths.has(sandbox)) return
    depths.set(sandbox, depth)
    sorted.filter(({ parent }) => parent === sandbox.name).forEach((child) => add(child, depth + 1))
  }
  sorted.filter(({ parent }) => !names.has(parent ?? '')).forEach((root) => add(root, 0))
  // A name that was used again can make a ring of parents.
  sorted.forEach((sandbox) => add(sandbox, 0))
  return Array.from(depths, ([sandbox, depth]) => ({ sandbox, depth }))
}

export class Sidebar {
  /** @type {{sandbox: Sandbox, depth: number}[]} */
  #rows = []
  /** @type {Usage[]} */
  #usage = []
  #list
  #onChoice

  /** @param {() => void} onChoice */
  constructor(onChoice) {
    this.#onChoice = onChoice
    const onSelect = () => this.step(0)
    this.#list = new List(byId('sandboxes'), { label: 'Sandboxes', rowHeight: 52, row: (place) => this.#row(place), onSelect })
  }

  /** @returns {Sandbox | undefined} */
  get chosen() {
    return this.#rows[this.#list.selected]?.sandbox
  }

  /** @param {Sandbox[]} sandboxes */
  setSandboxes(sandboxes) {
    const wanted = this.chosen ? (this.chosen.id ?? this.chosen.name) : sessionStorage.getItem('sandbox')
    this.#rows = outline(sandboxes)
    this.#list.total = this.#rows.length
    this.#list.selected = Math.max(this.#rows.findIndex(({ sandbox }) => (sandbox.id ?? sandbox.name) === wanted), 0)
    this.#list.draw()
    fill(byId('census'), `${sandboxes.filter(isUp).length} up`)
  }

  /** @param {Usage[]} usage */
  setUsage(usage) {
    this.#usage = usage
    this.#list.draw()
  }

  /** @param {number} distance */
  step(distance) {
    this.#list.select(Math.min(Math.max(this.#list.selected + distance, 0), this.#rows.length - 1))
    sessionStorage.setItem('sandbox', this.chosen?.id ?? '')
    this.#onChoice()
  }

  /** @param {number} place */
  #row(place) {
    const { sandbox, depth } = this.#rows[place]
    const usage = sandbox.state === 'running' && this.#usage.find(({ name }) => name === sandbox.name)
    const time = sandbox.ended ?? sandbox.created
    const facts = usage ? [`${Math.round(usage.cpu_percent)}% CPU`, size(usage.memory_bytes)] : [sandbox.state, time && ago(time)]
    const row = el(
      depth ? 'div.sandbox.child' : 'div.sandbox',
      stateDot(sandbox),
      el('span.name', sandbox.name),
      sandbox.unapplied && el('span.tag.warning', 'changes'),
      el('span.facts', [sandbox.workspace && baseName(sandbox.workspace), ...facts].filter(Boolean).join(' · ')),
    )
    row.style.setProperty('--depth', String(Math.min(depth, DEEPEST_INDENT)))
    return row
  }
}
