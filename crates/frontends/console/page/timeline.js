// The log as one list of events, or as a tree of programs. The server filters it, and sends the rows near the view.

import { Poll, call } from './api.js'
import { badge, describe, fieldsOf } from './describe.js'
import { button, byId, el, fill, isPressed, update } from './dom.js'
import { clock, count } from './format.js'
import { List } from './list.js'
import { complain, explain } from './notices.js'

/** @typedef {{number: number, record: Record<string, any> | null, has_program: boolean, depth: number, descendants: number}} Row */

const WINDOW = 200
const PAUSE = 1000
const DEEPEST_INDENT = 24

export class Timeline {
  #search = /** @type {HTMLInputElement} */ (byId('search'))
  #list
  /** @type {Poll | undefined} */
  #poll
  #sandbox = ''
  /** @type {{first: number, rows: Row[]}} */
  #window = { first: 0, rows: [] }
  /** Whether the view stays at the end as the log grows. */
  #isFollowing = true
  /** @type {Row | undefined} */
  #under
  /** @type {Set<number>} */
  #folded = new Set()
  /** The number of the event that is shown in full. */
  #detailed = -1

  constructor() {
    const [row, onSelect, onScroll] = [this.#row.bind(this), this.#moved.bind(this), this.#moved.bind(this, -1)]
    this.#list = new List(byId('events'), { label: 'Events', rowHeight: 28, row, onSelect, onScroll })
    this.#search.addEventListener('input', () => this.#restart())
    this.#search.addEventListener('keydown', (event) => {
      if (event.key === 'Enter' || event.key === 'ArrowDown' || (event.key === 'Escape' && !this.#search.value)) this.focus()
    })
    for (const toggle of byId('timeline').querySelectorAll('[aria-pressed]')) {
      toggle.addEventListener('click', () => {
        toggle.ariaPressed = String(!isPressed(toggle))
        this.#restart()
      })
    }
    byId('under').addEventListener('click', () => this.#narrowTo(undefined))
    this.#list.element.addEventListener('keydown', (event) => this.#pressed(event))
    this.#list.element.addEventListener('mousedown', ({ target }) => {
      if (/** @type {Element} */ (target).matches('.fold')) this.#fold(!this.#folded.has(this.#selected?.number ?? -1))
    })
  }

  /** @param {import('./sidebar.js').Sandbox} sandbox */
  show({ id = '' }) {
    if (id !== this.#sandbox) {
      this.#sandbox = id
      this.#under = undefined
      this.#folded.clear()
      this.#list.total = 0
      this.#restart()
    }
    this.#poll ??= new Poll((signal) => this.#load(signal), (error) => fill(byId('tally'), explain(error)))
  }

  hide() {
    this.#poll?.stop()
    this.#poll = undefined
  }

  focus() {
    this.#list.element.focus()
  }

  get #isTree() {
    return isPressed(byId('as-tree'))
  }

  /** @returns {Row | undefined} */
  get #selected() {
    return this.#window.rows[this.#list.selected - this.#window.first]
  }

  get #request() {
    const chips = Array.from(byId('groups').querySelectorAll('button'))
    const filter = {
      search: this.#search.value,
      hidden: chips.filter((chip) => !isPressed(chip)).map((chip) => chip.dataset.group),
      only_refused: isPressed(byId('only-refused')),
      under: this.#under?.number,
      is_tree: this.#isTree,
      folded: this.#isTree ? [...this.#folded] : [],
    }
    return { sandbox: this.#sandbox, filter }
  }

  #restart() {
    this.#isFollowing = !this.#isTree
    this.#window = { first: 0, rows: [] }
    this.#list.top = 0
    this.#list.select(-1)
    this.#drawDetail()
    byId('under').hidden = !this.#under
    fill(byId('under'), `Process ${this.#under?.record?.pid} and below  ×`)
    byId('timeline').ariaBusy = 'true'
    this.#poll?.now()
  }

  /** @param {AbortSignal} signal */
  async #load(signal) {
    const [list, request] = [this.#list, this.#request]
    const first = this.#isFollowing ? null : Math.max(Math.round(list.top - (WINDOW - list.span) / 2), 0)
    const reply = await call('events', { ...request, first, count: WINDOW }, signal)
    if (JSON.stringify(request) !== JSON.stringify(this.#request)) return 0
    const isSame = reply.total === list.total && JSON.stringify(this.#window) === JSON.stringify({ first: reply.first, rows: reply.rows })
    this.#window = { first: reply.first, rows: reply.rows }
    list.total = reply.total
    const isBehind = this.#isFollowing && list.top !== list.lastTop
    if (isBehind) list.top = list.lastTop
    if (isBehind || !isSame) list.draw()
    this.#drawDetail()
    this.#drawTally(reply)
    return reply.is_complete ? PAUSE : 0
  }

  /** @param {{total: number, events: number, damaged: number, progress: number, is_complete: boolean, is_cut: boolean}} reply */
  #drawTally({ total, events, damaged, progress, is_complete, is_cut }) {
    const shown = total === events ? count(total, 'event') : `${total.toLocaleString('en')} of ${count(events, 'event')}`
    const facts = [
      !is_complete && `Reading, ${Math.floor(progress * 100)}%`,
      this.#isTree ? count(total, 'program') : shown,
      damaged > 0 && count(damaged, 'damaged line'),
      is_cut && 'gabion log has the rest',
    ]
    fill(byId('tally'), facts.filter(Boolean).join(' · '))
    byId('timeline').ariaBusy = String(!is_complete)
    this.#list.element.dataset.empty = is_complete && total === 0 ? 'No event matches.' : ''
  }

  /** @param {number} selected -1 if the user only scrolled. */
  #moved(selected) {
    const [list, { first, rows }] = [this.#list, this.#window]
    const isAtEnd = selected < 0 ? list.top >= list.lastTop - 0.5 : selected === list.total - 1
    this.#isFollowing = isAtEnd && !this.#isTree
    const [from, to] = [Math.max(list.top - list.span / 2, 0), Math.min(list.top + 1.5 * list.span, list.total)]
    if (from < first || to > first + rows.length) this.#poll?.now()
    this.#drawDetail()
  }

  /** @param {KeyboardEvent} event */
  #pressed({ key }) {
    if (key === 'ArrowLeft' || key === 'ArrowRight') this.#fold(key === 'ArrowLeft')
    else if (key === 'Enter' && this.#selected?.has_program) this.#narrowTo(this.#selected)
    else if (key === 'Escape' && this.#list.selected >= 0) this.#closeDetail()
    else if (key === 'Escape' && this.#under) this.#narrowTo(undefined)
  }

  /** @param {boolean} isFolded */
  #fold(isFolded) {
    const row = this.#selected
    if (!row?.descendants) return
    if (isFolded) this.#folded.add(row.number)
    else this.#folded.delete(row.number)
    this.#list.draw()
    this.#poll?.now()
  }

  /** @param {Row | undefined} row */
  #narrowTo(row) {
    this.#under = row
    if (row) byId('as-tree').ariaPressed = 'false'
    this.#restart()
    this.focus()
  }

  #closeDetail() {
    this.#list.select(-1)
    this.#drawDetail()
    this.focus()
  }

  /** @param {number} place */
  #row(place) {
    const row = this.#window.rows[place - this.#window.first]
    if (!row) return el('div.event.pending')
    const record = row.record ?? { type: 'damaged' }
    const start = [el('span.time', clock(record.time)), el('span.pid', record.pid)]
    if (!this.#isTree) return el('div.event', start, badge(record), describe(record))
    const isFolded = this.#folded.has(row.number)
    const fold = el('span.fold', row.descendants > 0 && (isFolded ? '▸' : '▾'))
    const element = el('div.event', start, el('span.indent'), fold, describe(record), isFolded && el('span.tag', `${row.descendants} more`))
    element.style.setProperty('--depth', String(Math.min(row.depth, DEEPEST_INDENT)))
    return element
  }

  async #drawDetail() {
    const [row, detail, sandbox] = [this.#selected, byId('detail'), this.#sandbox]
    detail.hidden = this.#list.selected < 0
    if (detail.hidden) this.#detailed = -1
    if (!row?.record || row.number === this.#detailed) return
    this.#detailed = row.number
    const close = button('button.quiet', '×', () => this.#closeDetail())
    close.ariaLabel = 'Close'
    const narrow = row.has_program && button('button', 'Only this program and its children', () => this.#narrowTo(row))
    const draw = (/** @type {Record<string, any>} */ record) =>
      update(detail, [sandbox, row.number, record], () => [el('h2', badge(record), close), fieldsOf(record), narrow])
    draw(row.record)
    // A row's long fields are cut short.
    if (!JSON.stringify(row.record).includes('…')) return
    const whole = await call('event', { sandbox, number: row.number }).catch(complain)
    if (whole && this.#detailed === row.number && this.#sandbox === sandbox) draw(whole)
  }
}
