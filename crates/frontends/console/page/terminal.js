// A shell in the sandbox. The server emulates the terminal; this sends it keys, and shows its screen.

import { Poll, call } from './api.js'
import { byId, fill } from './dom.js'
import { pasted, sequenceFor } from './keys.js'
import { complain, explain } from './notices.js'
import { drawScreen } from './screen.js'

/**
 * @typedef {object} Frame
 * @property {import('./screen.js').Run[][]} lines
 * @property {number} columns
 * @property {number} version
 * @property {number} back How far it is scrolled back.
 * @property {boolean} has_ended
 * @property {boolean} application_cursor
 * @property {boolean} bracketed_paste
 */

const FRAME_PAUSE = 16
/** Characters in one request. */
const MOST_KEYS = 32_768
const PIXELS_PER_LINE = 30

export class Terminal {
  #typing = /** @type {HTMLTextAreaElement} */ (byId('typing'))
  /** @type {import('./sidebar.js').Sandbox} */
  #sandbox = { name: '', state: '' }
  /** @type {Frame | null} */
  #frame = null
  /** @type {Poll | undefined} */
  #poll
  #back = 0
  /** @type {string[]} */
  #unsent = []
  #isSending = false

  constructor() {
    const [typing, glass] = [this.#typing, byId('glass')]
    byId('open-terminal').addEventListener('click', () => this.#open())
    byId('close-terminal').addEventListener('click', () => this.#call('close-terminal').catch(complain))
    typing.addEventListener('keydown', (event) => this.#pressed(event))
    typing.addEventListener('input', (event) => /** @type {InputEvent} */ (event).isComposing || this.#takeText())
    typing.addEventListener('compositionend', () => this.#takeText())
    typing.addEventListener('paste', (event) => {
      event.preventDefault()
      this.#send(pasted(event.clipboardData?.getData('text/plain') ?? '', !!this.#frame?.bracketed_paste))
    })
    // While text is selected the focus stays away, so that Ctrl-C copies it.
    glass.addEventListener('click', () => getSelection()?.isCollapsed && typing.focus())
    glass.addEventListener('wheel', ({ deltaY }) => this.#scroll(-Math.sign(deltaY) * Math.ceil(Math.abs(deltaY) / PIXELS_PER_LINE)), { passive: true })
    new ResizeObserver(() => this.#fit()).observe(glass)
  }

  /** @param {import('./sidebar.js').Sandbox} sandbox */
  show(sandbox) {
    const isOther = sandbox.id !== this.#sandbox.id
    this.#sandbox = sandbox
    if (isOther) [this.#frame, this.#unsent, this.#back] = [null, [], 0]
    if (isOther || !this.#poll) this.#watch()
    this.#draw()
  }

  hide() {
    this.#poll?.stop()
    this.#poll = undefined
  }

  focus() {
    const target = this.#isLive ? this.#typing : byId(this.#sandbox.state === 'running' ? 'open-terminal' : 'tab-terminal')
    target.focus()
  }

  get #isLive() {
    return !!this.#frame && !this.#frame.has_ended
  }

  get #size() {
    const [cell, screen] = [byId('ruler').getBoundingClientRect(), byId('screen').getBoundingClientRect()]
    const columns = (screen.width / cell.width) * (byId('ruler').textContent ?? '').length
    return { rows: Math.floor(screen.height / cell.height), columns: Math.floor(columns) }
  }

  /** @param {string} name @param {object} [request] @param {AbortSignal} [signal] */
  #call(name, request, signal) {
    return call(name, { sandbox: this.#sandbox.id ?? '', ...request }, signal)
  }

  /** The first frame comes at once, and each later one when the screen has changed. */
  #watch() {
    /** @type {number | undefined} */
    let after
    this.#poll?.stop()
    this.#poll = new Poll(async (signal) => {
      const frame = await this.#call('screen', { after, back: this.#back }, signal)
      this.#frame = frame
      this.#back = frame?.back ?? 0
      this.#draw()
      if (after === undefined) this.#fit()
      after = frame?.version
      return this.#isLive ? FRAME_PAUSE : Infinity
    }, (error) => fill(byId('terminal-note'), explain(error)))
  }

  async #open() {
    try {
      await this.#call('open-terminal', this.#size)
      this.#frame = await this.#call('screen')
      this.#draw()
      if (this.#poll) this.#watch()
    } catch (error) {
      complain(error)
    }
  }

  #draw() {
    const [{ name, state }, isLive, open] = [this.#sandbox, this.#isLive, byId('open-terminal')]
    const hadFocus = [this.#typing, open, byId('close-terminal')].find((element) => element === document.activeElement)
    open.hidden = isLive
    open.toggleAttribute('disabled', state !== 'running')
    byId('close-terminal').hidden = this.#typing.hidden = !isLive
    const idle = state === 'running' ? `A shell runs inside ${name}, and is logged like any command.` : `${name} is ${state}.`
    const live = this.#back > 0 ? `${this.#back} lines back.` : 'Ctrl-] or F6 leaves the terminal. Shift-Page Up scrolls back.'
    fill(byId('terminal-note'), this.#frame?.has_ended && 'The terminal has closed. ', isLive ? live : idle)
    drawScreen(byId('screen'), this.#frame?.lines ?? [])
    if (hadFocus?.hidden) this.focus()
  }

  #fit() {
    if (!this.#poll || !this.#isLive) return
    const size = this.#size
    if (size.rows !== this.#frame?.lines.length || size.columns !== this.#frame.columns) this.#call('resize', size).catch(complain)
  }

  /** @param {number} lines */
  #scroll(lines) {
    const back = Math.max(this.#back + lines, 0)
    if (back === this.#back || !this.#poll) return
    this.#back = back
    this.#watch()
  }

  /** @param {KeyboardEvent} event */
  #pressed(event) {
    const page = this.#size.rows - 1
    const distance = event.shiftKey && { PageUp: page, PageDown: -page }[event.key]
    const sequence = sequenceFor(event, !!this.#frame?.application_cursor)
    if (event.key === 'F6' || (event.ctrlKey && event.key === ']')) byId('tab-terminal').focus()
    else if (distance) this.#scroll(distance)
    else if (sequence !== null) this.#send(sequence)
    else return
    event.preventDefault()
  }

  #takeText() {
    this.#send(this.#typing.value)
    this.#typing.value = ''
  }

  /** One request at a time keeps the keys in order. @param {string} text */
  async #send(text) {
    this.#scroll(-this.#back)
    this.#unsent = this.#unsent.concat(Array.from(text))
    if (this.#isSending) return
    this.#isSending = true
    try {
      while (this.#unsent.length > 0) await this.#call('keys', { text: this.#unsent.splice(0, MOST_KEYS).join('') })
    } catch (error) {
      this.#unsent = []
      complain(error)
    }
    this.#isSending = false
  }
}
