// A list of any length, of which only the rows in view exist.

import { el, fill } from './dom.js'

// Browsers cap an element's height. Past this, a pixel of the scroll bar stands for more than a pixel of rows.
const TALLEST = 8_000_000

/**
 * @typedef {object} Source
 * @property {string} label
 * @property {number} rowHeight
 * @property {(place: number) => HTMLElement} row
 * @property {(place: number) => void} onSelect When the user selects a row.
 * @property {() => void} [onScroll] When the user scrolls.
 */

export class List {
  total = 0
  selected = -1
  /** The row at the top, with a fraction for the part of it that is scrolled away. */
  top = 0
  #source
  #rows = el('div.rows')
  #extent = el('div.extent')
  /** The scroll position that `top` accounts for. */
  #knownScroll = 0

  /** @param {HTMLElement} element @param {Source} source */
  constructor(element, source) {
    this.element = element
    this.#source = source
    Object.assign(element, { role: 'listbox', tabIndex: 0, ariaLabel: source.label })
    element.classList.add('list')
    element.style.setProperty('--row', `${source.rowHeight}px`)
    fill(element, el('div.pinned', this.#rows), this.#extent)
    element.addEventListener('scroll', () => this.#scrolled())
    element.addEventListener('keydown', (event) => this.#pressed(event))
    // Not a click, which is lost if the row is drawn again before the button comes up.
    element.addEventListener('mousedown', ({ target }) => {
      const row = /** @type {Element} */ (target).closest('[role=option]')
      if (row) this.#choose(Number(row.ariaPosInSet) - 1)
    })
    new ResizeObserver(() => this.draw()).observe(element)
  }

  /** How many rows fit. */
  get span() {
    return this.element.clientHeight / this.#source.rowHeight
  }

  get lastTop() {
    return Math.max(this.total - this.span, 0)
  }

  get #scrollRange() {
    return Math.max(this.element.scrollHeight - this.element.clientHeight, 1)
  }

  /** Selects a row and brings it into view. @param {number} place */
  select(place) {
    this.selected = place
    if (place >= 0 && this.span > 0) this.top = Math.min(Math.max(this.top, place + 1 - this.span), place)
    this.draw()
  }

  draw() {
    const { element, total } = this
    const { rowHeight } = this.#source
    this.top = Math.min(this.top, this.lastTop)
    const first = Math.floor(this.top)
    const length = Math.min(Math.ceil(this.span) + 1, total - first)
    fill(this.#rows, Array.from({ length }, (_, offset) => this.#row(first + offset)))
    this.#rows.style.height = `${element.clientHeight}px`
    this.#rows.style.setProperty('--shift', `${Math.round((first - this.top) * rowHeight)}px`)
    this.#extent.style.height = `${Math.min(total * rowHeight, TALLEST)}px`
    const isShown = this.selected >= first && this.selected < first + length
    element.setAttribute('aria-activedescendant', isShown ? `${element.id}-${this.selected}` : '')

    const wanted = (this.top / (this.lastTop || 1)) * this.#scrollRange
    // Setting it without need would cut a smooth scroll short.
    if (Math.abs(this.#knownScroll - wanted) >= 1 || element.scrollTop === 0) {
      element.scrollTop = wanted
      this.#knownScroll = element.scrollTop
    }
  }

  /** @param {number} place */
  #row(place) {
    const id = `${this.element.id}-${place}`
    const [ariaPosInSet, ariaSetSize, ariaSelected] = [place + 1, this.total, place === this.selected].map(String)
    return Object.assign(this.#source.row(place), { id, role: 'option', ariaPosInSet, ariaSetSize, ariaSelected })
  }

  #scrolled() {
    if (this.element.scrollTop === this.#knownScroll) return
    this.#knownScroll = this.element.scrollTop
    this.top = Math.min(Math.max(this.#knownScroll / this.#scrollRange, 0), 1) * this.lastTop
    this.draw()
    this.#source.onScroll?.()
  }

  /** @param {KeyboardEvent} event */
  #pressed(event) {
    const page = Math.max(Math.floor(this.span) - 1, 1)
    const [above, below] = this.selected < 0 ? [Math.ceil(this.top) - 1, Math.min(Math.round(this.top + this.span), this.total)] : [this.selected, this.selected]
    /** @type {Record<string, number>} */
    const places = {
      ArrowDown: above + 1, j: above + 1, PageDown: above + page, End: this.total - 1,
      ArrowUp: below - 1, k: below - 1, PageUp: below - page, Home: 0,
    }
    if (!Object.hasOwn(places, event.key) || event.ctrlKey || event.altKey || event.metaKey) return
    event.preventDefault()
    if (this.total > 0) this.#choose(Math.min(Math.max(places[event.key], 0), this.total - 1))
  }

  /** @param {number} place */
  #choose(place) {
    this.select(place)
    this.#source.onSelect(place)
  }
}
