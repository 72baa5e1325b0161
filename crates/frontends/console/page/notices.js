// What the page tells and asks the user.

import { Failure } from './api.js'
import { button, byId, el, fill } from './dom.js'

const MOST_NOTICES = 3
const NOTICE_TIME = 8000

/** @param {unknown} error */
export function explain(error) {
  const fix = error instanceof Failure && error.fix
  return [el('span.cause', error instanceof Error ? error.message : String(error)), fix && el('span.fix', `Fix: ${fix}`)]
}

/** Bad news stays until it is dismissed. @param {import('./dom.js').Child[]} lines @param {boolean} [isBad] */
export function tell(lines, isBad = false) {
  const notices = byId('notices')
  const notice = el(isBad ? 'div.notice.bad' : 'div.notice', el('div', lines.map((line) => line && el('p', line))))
  const dismiss = button('button.quiet', '×', () => notice.remove())
  dismiss.ariaLabel = 'Dismiss'
  notice.append(dismiss)
  notices.append(notice)
  if (notices.children.length > MOST_NOTICES) notices.firstElementChild?.remove()
  if (!isBad) setTimeout(() => notice.remove(), NOTICE_TIME)
}

/** @param {unknown} error */
export function complain(error) {
  tell(explain(error), true)
}

export function dismissAll() {
  byId('notices').replaceChildren()
}

/**
 * Cancel has the focus, so that a stray key agrees to nothing.
 * @param {string} title @param {import('./dom.js').Child[]} lines @param {string} verb @returns {Promise<boolean>}
 */
export function confirm(title, lines, verb) {
  const dialog = /** @type {HTMLDialogElement} */ (byId('question'))
  if (dialog.open) return Promise.resolve(false)
  const [heading, cancel] = [el('h2', title), button('button', 'Cancel', () => dialog.close('no'))]
  heading.id = 'question-title'
  const answers = el('div.answers', cancel, button('button.primary', verb, () => dialog.close('yes')))
  fill(dialog, heading, lines.map((line) => line && el('p', line)), answers)
  dialog.returnValue = ''
  dialog.showModal()
  cancel.focus()
  return new Promise((resolve) => dialog.addEventListener('close', () => resolve(dialog.returnValue === 'yes'), { once: true }))
}
