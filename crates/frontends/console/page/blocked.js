// What the sandbox was refused, each with a button that allows just that.

import { Poll, call } from './api.js'
import { button, byId, el, escaped, fill, update } from './dom.js'
import { ago, count } from './format.js'
import { complain, confirm, explain, tell } from './notices.js'

/** @typedef {{subject: string, rule: string | null, is_address: boolean, state: string, reason: string, attempts: number, latest: string}} Host */

const PAUSE = 1500

export class Blocked {
  /** @type {import('./sidebar.js').Sandbox} */
  #sandbox = { name: '', state: '' }
  /** @type {Poll | undefined} */
  #poll

  constructor() {
    byId('hosts').addEventListener('keydown', (event) => {
      const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 }[event.key]
      if (!step) return
      event.preventDefault()
      const buttons = Array.from(byId('hosts').querySelectorAll('button'))
      buttons[buttons.findIndex((one) => one === document.activeElement) + step]?.focus()
    })
  }

  /** It is watched from any view, for the count on its tab. @param {import('./sidebar.js').Sandbox} sandbox */
  watch(sandbox) {
    const isOther = sandbox.id !== this.#sandbox.id
    this.#sandbox = sandbox
    if (!isOther) return
    this.#poll?.stop()
    this.#draw([], 0, false)
    this.#poll = new Poll(async (signal) => {
      const { hosts, unlisted, is_read } = await call('blocked', { sandbox: sandbox.id ?? '' }, signal)
      this.#draw(hosts, unlisted, is_read)
      return is_read ? PAUSE : PAUSE / 5
    }, (error) => fill(byId('blocked-note'), explain(error)))
  }

  show() {}

  hide() {}

  focus() {
    const target = byId('hosts').querySelector('button') ?? byId('tab-blocked')
    target.focus()
  }

  /** @param {Host[]} hosts @param {number} unlisted @param {boolean} isRead */
  #draw(hosts, unlisted, isRead) {
    const list = byId('hosts')
    fill(byId('blocked-count'), hosts.filter(({ state }) => state !== 'allowed').length || '')
    const rest = unlisted > 0 && ` ${count(unlisted, 'more attempt')} are only in the timeline.`
    fill(byId('blocked-note'), 'A rule holds at once, and for later starts of this sandbox.', rest)
    list.dataset.empty = isRead && hosts.length === 0 ? 'Nothing has been blocked.' : ''
    while (list.children.length > hosts.length) list.lastElementChild?.remove()
    hosts.forEach((host, number) => {
      const item = list.children[number] ?? list.appendChild(el('li', el('div.about'), el('div.verdict')))
      const [about, verdict] = item.children
      const facts = [host.reason, host.attempts > 0 && count(host.attempts, 'attempt'), ago(host.latest)]
      const rule = host.rule !== host.subject && host.rule
      update(about, [host, facts], () => [
        el('span.subject', host.subject),
        host.state === 'waiting' && el('span.tag.warning', 'waiting for you'),
        el('p.note', facts.filter(Boolean).join(' · ')),
        rule && el('p.note', 'The rule would be ', el('code', rule)),
      ])
      update(verdict, [host.state === 'allowed', this.#sandbox.state === 'removed'], () => [this.#verdict(host, number)])
    })
  }

  /** @param {Host} host @param {number} number */
  #verdict(host, number) {
    if (host.state === 'allowed') return el('span.tag.good', 'allowed since')
    if (!host.rule || this.#sandbox.state === 'removed') return null
    const allow = button('button', 'Allow', () => this.#allow(host, number))
    allow.ariaLabel = escaped(`Allow ${host.rule}`)
    return allow
  }

  /** @param {Host} host @param {number} number */
  async #allow({ rule, is_address }, number) {
    const { id, name } = this.#sandbox
    const warning = "This is an address, and may be this machine, your own network or a cloud's metadata service."
    if (is_address && !(await confirm(`Let ${name} reach ${rule}?`, [warning], 'Allow'))) return
    // The button is about to go, and a second Enter must not fall on the next host's.
    const item = /** @type {HTMLElement | undefined} */ (byId('hosts').children[number])
    if (item) Object.assign(item, { tabIndex: -1 }).focus()
    await call('allow', { sandbox: id, number }).then(({ notes }) => tell(notes), complain)
    this.#poll?.now()
  }
}
