// The diff, with apply and undo. It never changes under the reader, and an apply is of just what it shows.

import { call } from './api.js'
import { button, byId, el, fill } from './dom.js'
import { count } from './format.js'
import { List } from './list.js'
import { complain, confirm, explain, tell } from './notices.js'
import { changeInFull, changeRow, isPlain, title } from './patch.js'

/**
 * @typedef {import('./patch.js').Change} Change
 * @typedef {{digest: string, files: Change[], history: Change[], ignored: number, unlisted: number, failures: {message: string}[]}} Review
 */

const MOST_NAMED = 5

/** @param {string[]} names */
function someOf(names) {
  return names.slice(0, MOST_NAMED).join(', ') + (names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : '')
}

export class Changes {
  /** @type {import('./sidebar.js').Sandbox} */
  #sandbox = { name: '', state: '' }
  /** @type {Review | null} */
  #review = null
  /** @type {Change[]} */
  #items = []
  /** While it is in view. @type {AbortController | undefined} */
  #loading
  #isActing = false
  #list
  #onChange

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.#onChange = onChange
    const row = (/** @type {number} */ place) => changeRow(this.#items[place])
    this.#list = new List(byId('files'), { label: 'Changed files', rowHeight: 32, row, onSelect: () => this.#drawPatch() })
    byId('refresh').addEventListener('click', () => this.#load())
    byId('apply').addEventListener('click', () => this.#applyAll())
    byId('undo').addEventListener('click', () => this.#undo())
  }

  /** @param {import('./sidebar.js').Sandbox} sandbox */
  show(sandbox) {
    const isOther = sandbox.id !== this.#sandbox.id
    this.#sandbox = sandbox
    if (isOther) this.#draw(null, false)
    if (isOther || !this.#loading) this.#load()
  }

  hide() {
    this.#loading?.abort()
    this.#loading = undefined
  }

  focus() {
    this.#list.element.focus()
  }

  async #load() {
    this.#loading?.abort()
    const { signal } = (this.#loading = new AbortController())
    byId('changes').ariaBusy = 'true'
    fill(byId('overview'), 'Comparing…')
    try {
      const { review, can_undo } = await call('changes', { sandbox: this.#sandbox.id ?? '' }, signal)
      this.#draw(review, can_undo)
    } catch (error) {
      if (signal.aborted) return
      this.#draw(null, false)
      fill(byId('overview'), explain(error))
    }
    byId('changes').ariaBusy = 'false'
  }

  /** @param {Review | null} review @param {boolean} canUndo */
  #draw(review, canUndo) {
    const path = this.#items[this.#list.selected]?.path
    const items = review ? [...review.files, ...review.history] : []
    this.#review = review
    this.#items = items
    this.#list.total = items.length
    this.#list.select(Math.max(items.findIndex((item) => item.path === path), 0))
    const [held, conflicts] = this.#exceptions
    const none = this.#sandbox.workspace_mode === 'live' ? 'In live mode, changes reach the project at once' : 'No changes'
    const facts = [
      items.length > 0 ? count(items.length + (review?.unlisted ?? 0), 'change') : none,
      held.length > 0 && `${held.length} held back`,
      conflicts.length > 0 && count(conflicts.length, 'conflict'),
      review?.unlisted && `${review.unlisted} not listed`,
      review?.ignored && count(review.ignored, 'ignored file'),
      this.#sandbox.parent && `only ${this.#sandbox.parent} can take a child's changes`,
      ...(review?.failures ?? []).map(({ message }) => message),
    ]
    fill(byId('overview'), facts.filter(Boolean).join(' · '))
    byId('apply').toggleAttribute('disabled', !!this.#sandbox.parent || !items.some(isPlain))
    byId('undo').toggleAttribute('disabled', !canUndo)
    this.#drawPatch()
  }

  /** What is held back, and what conflicts. */
  get #exceptions() {
    const left = this.#items.filter((item) => !isPlain(item))
    return [left.filter((item) => item.held_back), left.filter((item) => !item.held_back)]
  }

  #drawPatch() {
    const [change, patch] = [this.#items[this.#list.selected], byId('patch')]
    patch.dataset.empty = change ? '' : 'There is nothing to review.'
    fill(patch, change && [el('h2', el('span.subject', title(change)), this.#choices(change)), ...changeInFull(change, this.#sandbox.name)])
    patch.scrollTo(0, 0)
  }

  /** @param {Change} change */
  #choices(change) {
    if (change.is_never_applied || change.has_raw_name || this.#sandbox.parent) return []
    const paths = [change.path, change.renamed_from].filter(Boolean)
    // A path takes all that is below it, also where a file and a directory have changed places.
    const isBelow = (/** @type {string | null} */ other) => paths.some((path) => !!other && `${other}/`.startsWith(`${path}/`))
    const others = this.#items.filter((other) => other !== change && !other.held_back && [other.path, other.renamed_from].some(isBelow))
    const [deleted, brought] = [true, false].map((is) => others.filter(({ kind }) => (kind === 'deleted') === is).map(title))
    /** @param {string} label @param {string | false} effect @param {string} [prefer] */
    const choice = (label, effect, prefer) => {
      const lines = [
        el('code', title(change)),
        effect,
        deleted.length > 0 && el('span.warning', `Deleted with it: ${someOf(deleted)}`),
        brought.length > 0 && `Applied with it: ${someOf(brought)}`,
        !!this.#review?.unlisted && el('span.warning', 'Changes below this path that are not listed come too.'),
        change.held_back && prefer !== 'host' && el('span.warning', `It is held back, as ${change.reason}. Commits that waited only for it arrive too.`),
        change.is_cut && el('span.warning', 'Not all of it is shown here.'),
      ]
      return button('button', label, () => this.#apply(`${label}?`, lines, { paths, prefer }))
    }
    if (change.conflict && !change.on_branch) {
      return [choice('Keep mine', "The sandbox's version is dropped.", 'host'), choice("Take the sandbox's", 'Your version is replaced.', 'sandbox')]
    }
    if (change.ref) return [choice('Apply this history', 'So are the other refs of its repository that are not held back. Files stay behind until you apply them.')]
    return [choice(change.held_back ? 'Apply this anyway' : 'Apply only this', change.directory && 'So is all that is in it.')]
  }

  #applyAll() {
    const [held, conflicts] = this.#exceptions.map((changes) => changes.map(({ path }) => path))
    const plain = this.#items.filter(isPlain)
    const unseen = plain.filter((change) => change.is_cut).length + (this.#review?.unlisted ?? 0)
    const deleted = plain.filter((change) => change.kind === 'deleted').map(({ path }) => path)
    const lines = [
      el('span', 'To ', el('code', this.#sandbox.workspace), '. You can undo this for 7 days.'),
      deleted.length > 0 && `Deleted: ${someOf(deleted)}`,
      held.length > 0 && el('span.warning', `Held back, and not applied: ${someOf(held)}`),
      conflicts.length > 0 && el('span.warning', `In conflict, so yours stays, with the sandbox's beside it if it has one: ${someOf(conflicts)}`),
      unseen > 0 && el('span.warning', `Not shown here in full: ${count(unseen, 'change')}`),
    ]
    return this.#apply(`Apply ${count(plain.length + (this.#review?.unlisted ?? 0), 'change')} of ${this.#sandbox.name}?`, lines, {})
  }

  /** @param {string} question @param {import('./dom.js').Child[]} lines @param {{paths?: string[], prefer?: string}} choice */
  #apply(question, lines, choice) {
    const request = { sandbox: this.#sandbox.id, digest: this.#review?.digest, ...choice }
    return this.#act(async () => {
      if (!(await confirm(question, lines, 'Apply'))) return false
      const { notes, is_complete } = await call('apply', request)
      tell(notes, !is_complete)
      return true
    })
  }

  #undo() {
    const { id: sandbox, name } = this.#sandbox
    return this.#act(async () => {
      const { apply, plan } = await call('undo', { sandbox })
      const { restored, removed, history } = plan
      const refs = history.map((/** @type {{ref: string}} */ moved) => moved.ref)
      const lists = Object.entries({ 'Put back': restored, 'Taken out': removed, 'Moved back': refs })
      const lines = lists.map(([label, names]) => names.length > 0 && `${label}: ${someOf(names)}`)
      if (!(await confirm(`Undo the last apply of ${name}?`, lines, 'Undo'))) return false
      tell((await call('undo', { sandbox, apply })).notes)
      return true
    })
  }

  /** One at a time. @param {() => Promise<boolean>} action Returns false if the user declined. */
  async #act(action) {
    if (this.#isActing) return
    this.#isActing = true
    const isDeclined = (await action().catch(complain)) === false
    this.#isActing = false
    if (isDeclined) return
    this.#onChange()
    if (!this.#loading) return
    this.focus()
    await this.#load()
  }
}
